package doctor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/xprtrdma/xprtrdma/verbs"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
)

func TestDoctorHost(t *testing.T) {
	const rxe = "sys/class/infiniband/rxe0"
	socket := func(addr ...byte) string {
		return fmt.Sprintf("  sl  local_address\n 7: %08X:12B7 00000000:0000 07\n", binary.NativeEndian.Uint32(addr))
	}
	connectX := map[string]string{
		"sys/class/infiniband/mlx5_0/device/uevent":             "DRIVER=mlx5_core\nPCI_SLOT_NAME=0000:03:00.0\n",
		"sys/class/infiniband/mlx5_0/ports/1/gids/1":            "fe80:0000:0000:0000:0e42:a1ff:fe00:0001\n",
		"sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/1": "RoCE v2\n",
		"sys/class/infiniband/mlx5_0/ports/1/gids/2":            "0000:0000:0000:0000:0000:ffff:c000:0209\n",
		"sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/2": "IB/RoCE v1\n",
		"sys/class/infiniband/mlx5_0/ports/1/gids/3":            "0000:0000:0000:0000:0000:ffff:c000:0201\n",
		"sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/3": "RoCE v2\n",
		"proc/net/udp": "\n",
	}
	for _, tc := range []struct {
		files   map[string]string
		devices []ibv.Device
		check   string
		verdict verdict
		part    string
	}{
		{nil, nil, "devices", neutral, "no RDMA device"},
		{map[string]string{rxe: ""}, nil, "devices", doubt, "-tags ibv"},
		{nil, []ibv.Device{{Name: "mlx5_0", Link: "RoCE", Active: true}}, "device", good, "mlx5_0: RoCE"},
		{nil, []ibv.Device{{Name: "mlx5_0"}}, "device", doubt, "no port is up"},
		{nil, []ibv.Device{{Name: "mlx5_0", Err: errors.New("no access")}}, "device", doubt, "no access"},
		{connectX, nil, "UDP 4791", doubt, "mlx5_0 takes it in hardware on 192.0.2.1, so"},
		{connectX, nil, "UDP 4791", doubt, "devlink dev param set pci/0000:03:00.0 name enable_roce value false"},
		{connectX, []ibv.Device{{Name: "mlx5_0"}}, "UDP 4791", neutral, "ibv uses the card"},
		{nil, nil, "memlock", neutral, "cannot be read"},
		{map[string]string{"proc/self/limits": "Max locked memory  unlimited  unlimited  bytes\n"}, nil, "memlock", good, "unlimited"},
		{map[string]string{rxe: "", "proc/self/limits": "Max locked memory  65536  65536  bytes\n"}, nil, "memlock", doubt, "ulimit -l"},
		{map[string]string{rxe: "", "proc/self/limits": "Max locked memory  65536\n", "proc/self/status": "CapEff:\t0000000000004000\n"}, nil, "memlock", good, "CAP_IPC_LOCK"},
		{map[string]string{"proc/sys/net/core/rmem_max": "212992\n", "proc/sys/net/core/wmem_max": "4194304\n"}, nil, "socket buffers", doubt, "|sysctl -w net.core.rmem_max=4194304"},
		{map[string]string{"proc/net/udp": " 7: 00000000:0035 0100007F:12B7 07\n"}, nil, "UDP 4791", good, "free"},
		{map[string]string{"proc/net/udp": socket(192, 0, 2, 1)}, nil, "UDP 4791", doubt, "in use on 192.0.2.1,"},
		{map[string]string{"proc/net/udp": socket(0, 0, 0, 0)}, nil, "UDP 4791", doubt, "every address"},
		{map[string]string{"proc/net/udp": socket(0, 0, 0, 0), rxe: ""}, nil, "UDP 4791", doubt, "rxe has it"},
	} {
		root := fstest.MapFS{}
		for name, text := range tc.files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		h := host{root: root, linux: true, devices: tc.devices}
		if tc.devices == nil {
			h.devicesErr = errors.ErrUnsupported
		}
		findings := h.examine()
		if !slices.ContainsFunc(findings, func(f finding) bool {
			return f.Check == tc.check && f.Verdict == tc.verdict && strings.Contains(f.Text+"|"+f.Cure, tc.part)
		}) {
			t.Errorf("no finding %s %s with %q in %+v", tc.verdict, tc.check, tc.part, findings)
		}
	}
}

func TestCureForARejectedMTU(t *testing.T) {
	err := &verbs.OpError{Provider: "roce", Op: "connect", Err: errors.Join(verbs.ErrRejected, verbs.ErrMTU)}
	if cure := cureForDial(&attempt{provider: "roce", err: err}, "192.0.2.1:20049"); !strings.Contains(cure, "same MTU") {
		t.Errorf("the cure is %q", cure)
	}
}

func TestLoss(t *testing.T) {
	for want, infos := range map[verdict][]verbs.Info{
		good:  {{}, {PortCongestion: 1}},
		doubt: {{Retransmits: 1}, {OutOfOrder: 1}, {PortErrors: 1}},
	} {
		for _, info := range infos {
			info.RemoteAddr = netip.MustParseAddrPort("192.0.2.2:20049")
			if f := checkLoss(info); f.Verdict != want || strings.Contains(f.Text, "192.0.2.2 loses") != (want == doubt) {
				t.Errorf("%+v gives %+v", info, f)
			}
		}
	}
}
