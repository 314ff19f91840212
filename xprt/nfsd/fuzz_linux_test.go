package nfsd_test

import (
	"bytes"
	"os"
	"slices"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/rpcmsg"
	"github.com/xprtrdma/xprtrdma/xprt"
	proto "github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
	"github.com/xprtrdma/xprtrdma/xprt/nfsbind"
)

// A fuzzer cannot guess handles and state IDs, so its input has these in their place.
const (
	fakeDir, fakeFile, fakeLink = "DIR_", "FILE", "LINK"
	fakeState                   = "STATE_OF_OPN"
)

// fuzz makes each input a call to a new server of a small directory. The reply must fit,
// must parse by nfsbind's tables, and must leave alone what is outside the export.
func fuzz(f *testing.F, message func(p *peer, number uint8, args raw) []byte) {
	state := memoryDir(f)
	top, binding := memoryDir(f), nfsbind.New(nil)
	f.Fuzz(func(t *testing.T, number uint8, args []byte, chunkAt uint8, room uint16) {
		must(t, os.RemoveAll(top+"/export"))
		must(t, os.RemoveAll(state))
		tree(t, top, "export/file", "export/dir/below", "secret")
		must(t, os.Symlink("../secret", top+"/export/link"))
		p := connect(t, newServer(t, openDir(t, top+"/export", state), trusting), "c").ready()
		open := p.open(proto.OK, p.at("file"), "o", proto.ShareBoth, 0)
		args = bytes.ReplaceAll(args, []byte(fakeState), open.Other[:])
		for fake, name := range map[string]string{fakeDir: ".", fakeFile: "file", fakeLink: "link"} {
			args = bytes.ReplaceAll(args, xdr(fake), xdr(p.lookup3(name)))
		}

		try := func(args raw) {
			req := xprt.Request{Msg: message(p, number, args), MaxReply: 1024 + int(room)}
			if at := len(req.Msg) - 4*int(chunkAt-1); chunkAt > 0 && at >= 8 {
				req.Payloads = []xprt.Payload{{Position: at &^ 3, Data: []byte("data")}}
			}
			var resp xprt.Response
			p.srv.ServeRPC(t.Context(), &req, &resp)
			size, err := rpcmsg.CheckReply(p.xid, resp.Msg, resp.Payloads)
			reply := rpcmsg.AppendWhole(nil, resp.Msg, resp.Payloads)
			if err == nil {
				_, err = binding.Reply(req.Msg, reply, nil, nil)
			}
			if err != nil || size > int64(req.MaxReply) && len(resp.Payloads) == 0 || size%4 != 0 {
				t.Errorf("%x gets a reply of %d bytes, with room for %d: %v\n%x", args, size, req.MaxReply, err, reply)
			}
		}
		try(args)
		// A server costs as much as a hundred calls, so it also gets the input's neighbours.
		for at := 0; at+4 <= min(len(args), 400); at += 4 {
			try(args[:at])
			try(slices.Concat(args[:at], xdr(-1), args[at+4:]))
		}
		entries, _ := os.ReadDir(top)
		if secret, _ := os.ReadFile(top + "/secret"); string(secret) != "secret" || len(entries) != 2 {
			t.Errorf("outside the export there are now %v, and the secret is %q", entries, secret)
		}
	})
}

func FuzzVersion3(f *testing.F) {
	attrs, zero := xdr(true, 0o644, true, 0, true, 0, true, uint64(9), 1, 2, 5, 5), uint64(0)
	for procedure, args := range []raw{
		proto.ProcGetattr:     xdr(fakeFile),
		proto.ProcSetattr:     xdr(fakeLink, attrs, false),
		proto.ProcLookup:      xdr(fakeDir, ".."),
		proto.ProcAccess:      xdr(fakeFile, 63),
		proto.ProcReadlink:    xdr(fakeLink),
		proto.ProcRead:        xdr(fakeFile, zero, 100),
		proto.ProcWrite:       xdr(fakeFile, zero, 4, 2, "data"),
		proto.ProcCreate:      xdr(fakeDir, "link", 0, attrs),
		proto.ProcMkdir:       xdr(fakeDir, "new", attrs),
		proto.ProcSymlink:     xdr(fakeDir, "new", attrs, "../secret"),
		proto.ProcMknod:       xdr(fakeDir, "new", proto.TypeFIFO, attrs),
		proto.ProcRemove:      xdr(fakeDir, "link"),
		proto.ProcRmdir:       xdr(fakeDir, "dir"),
		proto.ProcRename:      xdr(fakeDir, "file", fakeDir, "../new"),
		proto.ProcLink:        xdr(fakeLink, fakeDir, "new"),
		proto.ProcReaddir:     xdr(fakeDir, zero, zero, 200),
		proto.ProcReaddirPlus: xdr(fakeDir, zero, zero, 4096, 4096),
		proto.ProcFSStat:      xdr(fakeDir),
		proto.ProcFSInfo:      xdr(fakeDir),
		proto.ProcPathconf:    xdr(fakeDir),
		proto.ProcCommit:      xdr(fakeFile, zero, 0),
		128 + proto.MountMnt:  xdr("/dir"),
	} {
		if args != nil {
			f.Add(uint8(procedure), []byte(args), uint8(0), uint16(0))
		}
	}
	fuzz(f, func(p *peer, number uint8, args raw) []byte {
		if number >= 128 {
			return p.message(proto.ProgramMount, 3, uint32(number-128), args)
		}
		return p.message(proto.ProgramNFS, 3, uint32(number), args)
	})
}

func FuzzVersion4(f *testing.F) {
	dir, file, zero := xdr(proto.OpPutFH, fakeDir), xdr(proto.OpPutFH, fakeFile), uint64(0)
	open, current := proto.StateID{Other: [12]byte([]byte(fakeState))}, proto.CurrentStateID
	all := proto.Bitmap{1<<32 - 1, 1<<32 - 1, 1<<32 - 1}.Without(proto.BitmapOf(proto.AttrTimeAccessSet, proto.AttrTimeModifySet))
	attrs := xdr(proto.BitmapOf(proto.AttrSize, proto.AttrMode, proto.AttrOwner, proto.AttrTimeModifySet), []byte(xdr(zero, 0o644, "0", 1, zero, 0)))
	for _, ops := range [][]raw{
		{dir, xdr(proto.OpLookup, "dir"), xdr(proto.OpLookupP), xdr(proto.OpGetFH), xdr(proto.OpGetattr, all), xdr(proto.OpAccess, 63)},
		{dir, xdr(proto.OpReaddir, zero, zero, 4096, 4096, all), xdr(proto.OpSecInfo, "file"), putRoot, xdr(proto.OpSecInfoNoName, 0)},
		{file, writeOp(open, 1, "data"), readOp(open, 9), xdr(proto.OpCommit, zero, 0), xdr(proto.OpSetattr, open, attrs)},
		{dir, xdr(proto.OpCreate, proto.TypeSymlink, "../secret", "new", attrs), xdr(proto.OpReadlink), xdr(proto.OpNVerify, 1, 1<<proto.AttrType, 4, 1)},
		{file, xdr(proto.OpSaveFH), dir, xdr(proto.OpLink, "new"), xdr(proto.OpRestoreFH), dir, xdr(proto.OpSaveFH), xdr(proto.OpRename, "new", "link"), xdr(proto.OpRemove, "link")},
		{dir, xdr(proto.OpOpen, 0, 3, 1, zero, "p", 1, 0, attrs, 0, "new"), xdr(proto.OpOpenDowngrade, current, 0, 1, 0), closeCurrent},
		{file, lockOp(2, false, 1, 9, open, "l"), xdr(proto.OpLockU, 2, 0, current, zero, uint64(4)), xdr(proto.OpLockT, 1, zero, uint64(9), zero, "m")},
		{xdr(proto.OpTestStateID, 1, open), xdr(proto.OpBackchannelCtl, 1, 1, 1, 0, "m", 0, 0, 0), xdr(proto.OpFreeStateID, open)},
		{xdr(proto.OpExchangeID, zero, "c", 0, 0, 1, "a", "b", zero, 0), xdr(proto.OpCreateSession, zero, 1, 0, roomy, roomy, 0, 0)},
		{xdr(proto.OpBindConnToSession, zero, zero, 1, 0)},
		{xdr(proto.OpDestroySession, zero, zero), xdr(proto.OpDestroyClientID, zero), xdr(proto.OpReclaimComplete, 0)},
	} {
		f.Add(uint8(len(ops)), []byte(slices.Concat(ops...)), uint8(0), uint16(4096))
	}
	fuzz(f, func(p *peer, number uint8, args raw) []byte {
		if count := int(number % 16); number&64 == 0 {
			args = xdr(count+1, p.sequence(number&128 != 0), args)
		} else {
			args = xdr(count, args)
		}
		return p.message(proto.ProgramNFS, 4, proto.ProcCompound, xdr("", 1, args))
	})
}
