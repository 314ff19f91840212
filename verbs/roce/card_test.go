package roce_test

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/internal/testkit/bubble"
	"github.com/xprtrdma/xprtrdma/internal/testkit/simnet"
)

func TestCardThatTakesThePortIsNamed(t *testing.T) {
	defer func(root fs.FS) { packetio.Root = root }(packetio.Root)
	const device = "sys/class/infiniband/mlx5_0/"
	packetio.Root = fstest.MapFS{
		device + "device/uevent":             {Data: []byte("DRIVER=mlx5_core\nPCI_SLOT_NAME=0000:03:00.0\n")},
		device + "ports/1/gids/3":            {Data: []byte("::ffff:" + clientIP + "\n")},
		device + "ports/1/gid_attrs/types/3": {Data: []byte("RoCE v2\n")},
	}
	bubble.Test(t, func(t *testing.T) {
		p := simnet.New(lan).Provider(clientIP, nil)
		_, result := dial(t, p, serverAddr)
		dialErr := <-result
		if !errors.Is(dialErr, syscall.ETIMEDOUT) {
			t.Error(dialErr)
		}
		for _, said := range []any{dialErr, p.Probe(t.Context(), serverIP), listen(t, p, clientIP+":1").Info().Note} {
			if text := fmt.Sprint(said); !strings.Contains(text, "card mlx5_0 takes UDP port 4791") || !strings.Contains(text, "devlink dev reload pci/0000:03:00.0") {
				t.Error(text)
			}
		}
	})
}
