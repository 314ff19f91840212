package nfs_test

import (
	"slices"
	"testing"

	"github.com/xprtrdma/xprtrdma/internal/testkit/nfstest"
	"github.com/xprtrdma/xprtrdma/xprt/nfs"
)

func TestVersionIsNegotiated(t *testing.T) {
	for name, tc := range map[string]struct {
		faults faults
		want   string
	}{
		"both":                     {faults{}, "4.1"},
		"only 4":                   {faults{Only: 4}, "4.1"},
		"only 3":                   {faults{Only: 3}, "3"},
		"MOUNT refuses":            {faults{Mount: func(string) string { return "" }}, "4.1"},
		"no session is given":      {faults{Before: always("CREATE_SESSION", nfstest.NoSpace)}, "3"},
		"4.1 lacks the path":       {faults{Before: always("LOOKUP", nfstest.NoEnt)}, "3"},
		"4.1 has another by that ": {faults{Mount: func(path string) string { return map[string]string{"/export": "sub"}[path] }}, "3"},
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t, "", tc.faults)
			r.SetFile("sub/f", nil)
			fsys := r.mount(t, nfs.Config{})
			if got := fsys.Version(); got != tc.want {
				t.Errorf("version %s, want %s", got, tc.want)
			}
			if must(t, fsys.Close()); r.Mounts() != 0 && name != "no session is given" {
				t.Errorf("the server still holds %d mounts, clients or sessions", r.Mounts())
			}
		})
	}
	wantText(t, errOf(start(t, "3", faults{Only: 4}).tryMount(t, "/export", nfs.Config{})), "only version 4")
}

func TestInnerExports(t *testing.T) {
	for version, want := range map[string][]string{"3": {"a/inner"}, "4.1": nil, "": nil} {
		r := start(t, version, faults{Exports: []string{"/export", "/export/a/inner", "/exported"}})
		if got := r.mount(t, nfs.Config{}).InnerExports(); !slices.Equal(got, want) {
			t.Errorf("version %q: %q", version, got)
		}
	}
}

func TestURLSpellings(t *testing.T) {
	r := start(t, "", faults{})
	fsys, err := nfs.Mount(t.Context(), r.Addr.String()+":/export", &nfs.Config{Provider: r.provider, Version: "4"})
	must(t, err)
	must(t, fsys.Close())
	fsys, err = nfs.Mount(t.Context(), r.URL("/export", "")+"&uid=4294967294,gid=7", &nfs.Config{Provider: r.provider})
	must(t, err)
	if must(t, fsys.Close()); r.Cred().UID != 4294967294 || r.Cred().GID != 7 {
		t.Errorf("the calls are from %+v", r.Cred())
	}
}
