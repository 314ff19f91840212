package doctor

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/xprtrdma/xprtrdma/cmd/rpcping/internal/units"
	"github.com/xprtrdma/xprtrdma/internal/packetio"
	"github.com/xprtrdma/xprtrdma/verbs/ibv"
)

const (
	// wantMemlock lets a client keep 64 calls of 1 MiB in flight.
	wantMemlock = 64 << 20

	// wantSocketBuffer is what the roce provider asks for.
	wantSocketBuffer = 4 << 20

	rocePort   = 4791
	capIPCLock = 14
)

// A host is what the doctor reads about this machine. It opens no socket, so
// it cannot disturb a program that is using RoCE.
type host struct {
	root       fs.FS
	linux      bool
	devices    []ibv.Device
	devicesErr error
}

func (h host) examine() []finding {
	findings := append(h.checkDevices(), finding{Check: "iwarp", Verdict: good, Text: "needs only TCP"})
	if !h.linux {
		return append(findings, finding{Check: "roce", Verdict: neutral, Text: "needs Linux"})
	}
	findings = append(findings, h.checkMemlock(), h.checkSocketBuffers())
	cards := h.checkCards()
	if port := h.checkRoCEPort(); len(cards) == 0 || port.Verdict != good {
		findings = append(findings, port)
	}
	return append(findings, cards...)
}

// checkCards finds the cards that take RoCE's port without holding a socket.
func (h host) checkCards() (findings []finding) {
	for _, card := range packetio.Cards(h.root) {
		f := finding{Check: "UDP 4791", Verdict: doubt, Cure: card.Cure(),
			Text: fmt.Sprintf("%s takes it in hardware on %s, so roce receives nothing there", card.Name, strings.Trim(fmt.Sprint(card.Addrs), "[]"))}
		if h.devicesErr == nil {
			f.Verdict, f.Text, f.Cure = neutral, f.Text+"; ibv uses the card", ""
		}
		findings = append(findings, f)
	}
	return findings
}

func (h host) checkDevices() (findings []finding) {
	f := finding{Check: "devices", Verdict: doubt}
	switch names := strings.Join(packetio.Devices(h.root), ", "); {
	case h.devicesErr == nil:
	case names == "":
		f.Verdict, f.Text = neutral, "no RDMA device; roce and iwarp need none"
	case errors.Is(h.devicesErr, errors.ErrUnsupported):
		f.Text = "the kernel has " + names + ", which this build cannot use"
		f.Cure = "take the release's archive that ends in -ibv, or build one: apt-get install gcc libibverbs-dev librdmacm-dev ibverbs-providers && " +
			"CGO_ENABLED=1 go install -tags ibv github.com/xprtrdma/xprtrdma/cmd/rpcping@latest"
	default:
		f.Text = fmt.Sprintf("the kernel has %s, but: %v", names, h.devicesErr)
		f.Cure = "install the user-space driver (Debian's ibverbs-providers), and give a container /dev/infiniband"
	}
	if h.devicesErr != nil {
		return []finding{f}
	}
	for _, d := range h.devices {
		f := finding{Check: "device", Verdict: good, Text: fmt.Sprintf("%s: %s, registration %s", d.Name, d.Link, d.Registration)}
		if d.Firmware != "" {
			f.Text += ", firmware " + d.Firmware
		}
		switch {
		case d.Err != nil:
			f.Verdict, f.Text = doubt, fmt.Sprintf("%s: %v", d.Name, d.Err) // it names the cure
		case !d.Active:
			f.Verdict, f.Text = doubt, d.Name+": no port is up"
			f.Cure = "check the cable, the interface (ip link set DEV up), and on InfiniBand the subnet manager"
		case d.Note != "":
			f.Text += " (" + d.Note + ")"
		}
		findings = append(findings, f)
	}
	return findings
}

// value returns the first word after prefix, on the line of a file that starts so.
func (h host) value(file, prefix string) string {
	text, _ := fs.ReadFile(h.root, file) // one that cannot be read has no lines
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok && strings.TrimSpace(rest) != "" {
			return strings.Fields(rest)[0]
		}
	}
	return ""
}

func (h host) checkMemlock() finding {
	f := finding{Check: "memlock", Verdict: good, Text: h.value("proc/self/limits", "Max locked memory")}
	limit, err := strconv.ParseUint(f.Text, 10, 64)
	if err != nil {
		if f.Text != "unlimited" {
			f.Verdict, f.Text = neutral, "the limit cannot be read"
		}
		return f
	}
	f.Text = units.Bytes(float64(limit))
	switch caps, _ := strconv.ParseUint(h.value("proc/self/status", "CapEff:"), 16, 64); {
	case caps>>capIPCLock&1 != 0:
		f.Text += ", which CAP_IPC_LOCK overrides"
	case limit >= wantMemlock:
	case len(packetio.Devices(h.root)) == 0:
		f.Verdict, f.Text = neutral, f.Text+"; only a device needs more"
	default:
		f.Verdict, f.Text = doubt, f.Text+", and a device must lock every buffer in flight"
		f.Cure = "ulimit -l unlimited; for a service LimitMEMLOCK=infinity; for a container --ulimit memlock=-1"
	}
	return f
}

func (h host) checkSocketBuffers() finding {
	f := finding{Check: "socket buffers", Verdict: good}
	var sizes, settings []string
	for _, name := range []string{"rmem_max", "wmem_max"} {
		n, err := strconv.Atoi(h.value("proc/sys/net/core/"+name, ""))
		if err != nil {
			f.Verdict, f.Text = neutral, "the limits cannot be read from here"
			return f
		}
		sizes = append(sizes, name+" "+units.ExactSize(n))
		if n < wantSocketBuffer {
			settings = append(settings, fmt.Sprintf("net.core.%s=%d", name, wantSocketBuffer))
		}
	}
	f.Text = strings.Join(sizes, ", ")
	if len(settings) > 0 {
		f.Verdict, f.Text = doubt, f.Text+"; roce works, but paces bulk data to fit"
		f.Cure = "sysctl -w " + strings.Join(settings, " ")
	}
	return f
}

func (h host) checkRoCEPort() finding {
	f := finding{Check: "UDP 4791", Verdict: doubt, Cure: "use --provider ibv or iwarp, or find the program that has it: ss -ulpn sport = :4791"}
	taken, err := h.roceSockets()
	var addrs []string
	for _, addr := range taken {
		addrs = append(addrs, addr.String())
	}
	switch {
	case err != nil:
		return finding{Check: f.Check, Verdict: neutral, Text: err.Error()}
	case len(taken) == 0:
		return finding{Check: f.Check, Verdict: good, Text: "free, so roce can run here"}
	case !slices.ContainsFunc(taken, netip.Addr.IsUnspecified):
		f.Text = "in use on " + strings.Join(addrs, ", ") + ", where no other process can use roce"
		f.Cure = "give roce another address (--source), or find the program that has it: ss -ulpn sport = :4791"
	case slices.ContainsFunc(packetio.Devices(h.root), func(name string) bool { return strings.HasPrefix(name, "rxe") }):
		f.Text = "the kernel's rxe has it, so roce cannot run here"
		f.Cure = "use --provider ibv, or give the port up: modprobe -r rdma_rxe"
	default:
		f.Text = "in use on every address, so roce cannot run here"
	}
	return f
}

// roceSockets returns the addresses on which RoCE's UDP port is bound.
func (h host) roceSockets() (addrs []netip.Addr, err error) {
	v4, err := fs.ReadFile(h.root, "proc/net/udp")
	v6, _ := fs.ReadFile(h.root, "proc/net/udp6") // missing without IPv6
	for line := range strings.Lines(string(v4) + string(v6)) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		digits, ok := strings.CutSuffix(fields[1], fmt.Sprintf(":%04X", rocePort))
		b, _ := hex.DecodeString(digits)
		for i := 0; i+4 <= len(b); i += 4 { // it is printed as words of the host's order
			binary.NativeEndian.PutUint32(b[i:], binary.BigEndian.Uint32(b[i:]))
		}
		if addr, valid := netip.AddrFromSlice(b); ok && valid && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs, err
}
