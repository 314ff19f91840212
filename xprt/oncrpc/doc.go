// Package oncrpc makes and serves typed ONC RPC calls (RFC 5531) over package
// xprt, on RDMA or TCP, with the AUTH_NONE and AUTH_SYS credentials.
//
// # Types
//
// Arguments and results are Go values, mapped to XDR (RFC 4506) as in
// github.com/rasky/go-xdr/xdr2, whose tags this package extends:
//
//	int32, uint32, int64, uint64   int, unsigned, hyper, unsigned hyper
//	other integers                 int or unsigned, if the value fits
//	bool, float32, float64         bool, float, double
//	an integer type that is Enum   enum
//	string, []byte, [N]byte        string<>, opaque<>, opaque[N]
//	[]T, [N]T                      T<>, T[N]
//	`xdr:"max=N"`, or Bounded      string<N>, opaque<N>, T<N>
//	struct                         its exported fields; struct{} is void
//	*T `xdr:"optional"`            T *
//	Payload                        an opaque<> that may be placed directly
//	[16]byte                       quadruple, as its bits
//
// A union is a struct with a field tagged `xdr:"union"`, and then its arms:
//
//	type result struct {
//		Status uint32   `xdr:"union"`
//		OK     Attr     `xdr:"unioncase=0,unioncase=1"`
//		_      struct{} `xdr:"unioncase=2"` // void
//		Reason string   `xdr:"unioncase=default,max=255"`
//	}
//
// With no default arm, a discriminant that selects no arm stands for void. With
// `xdr:"union,nodefault"` it is an error, as in a .x file's union that has no
// default.
//
// A value that cannot be sent exactly is refused with an error that names its
// field. So are maps, interfaces, and structs that have only unexported fields or
// embed an unexported struct. A time.Time goes as a string in the form of RFC
// 3339. A type can also encode itself, as a [Marshaler] and an [Unmarshaler].
//
// # Generated code
//
// The types that github.com/buildbarn/go-xdr and github.com/xdrpp/goxdr generate
// from a .x file are known by their methods; see [RegisterUnion] and
// [RegisterGoxdr]. They cannot mark an opaque as a [Payload], so every opaque<>
// in them may be one. In a result each takes the next of [Call.Sinks], and
// [Call.MaxResult] must say how long the rest can be. A handler's arguments hold
// copies, unless they are goxdr's and [Procedure.Borrow] is set. buildbarn's code
// copies all that it reads, so a result with one of its types comes whole, in a
// Reply chunk if it is long, and is then copied to the sinks.
//
// # Limits
//
// A message can make the decoder allocate at most 1 MiB plus eight times its
// own length, and nest at most 100 deep. A linked list whose link is its last
// field may have any length. Generated code allocates a few times more, and its
// lists may have about 8,000 entries. Bytes after the last field are ignored.
//
// # Cost
//
// Each type is examined once. After that a call allocates only what its values
// point to, and a typed handler's argument and result. Payloads are not copied,
// and dispatch to a raw handler allocates nothing.
package oncrpc

// A Payload is an opaque<> that the program's binding makes eligible for direct
// data placement, such as the data of an NFS READ or WRITE. It moves between
// the two sides' own buffers without a copy.
//
// In a call's arguments it is in use until the call returns. In its result it
// is the start of the next of [Call.Sinks], or a copy if none is left. In a
// handler's arguments it is valid until the reply has left, so the result may
// refer to it. In a handler's result it is in use until [xprt.Response.Done].
type Payload []byte
