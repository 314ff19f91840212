package cli

import (
	"strconv"
	"time"

	"github.com/xprtrdma/xprtrdma/verbs/provider"
)

// fabricFlags declares, in common, the settings that a network may ask for. They
// reach cfg once fs is parsed.
func fabricFlags(fs, common *Flags, cfg *provider.Config) {
	class := common.Count("traffic-class", 0, 0, 255, "roce, ibv: the IP traffic class `N`, which is the DSCP times 4")
	mtu := common.Choice("mtu", "", []string{"256", "512", "1024", "2048", "4096"}, "roce: the most `BYTES` in a packet (default: by the route)")
	ack := common.Duration("ack-timeout", 0, time.Millisecond, "roce, ibv: wait this `DURATION` for an acknowledgement")
	segment := common.Size("segment-size", 0, 64, 64704, "iwarp: the most `BYTES` in a frame (default: to suit the peer)")
	common.BoolVar(&cfg.NoGSO, "no-gso", false, "roce: send packets one by one")
	fs.afterParse(func() {
		cfg.TrafficClass, cfg.ACKTimeout, cfg.SegmentSize = uint8(*class), *ack, *segment
		cfg.MTU, _ = strconv.Atoi(*mtu) // 0 if it was not given
	})
}
