package nfsbind

import (
	"maps"
	"slices"
	"testing"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
)

// sample encodes a value of shape s. Each union takes the arm that variant picks.
func sample(s *shape, variant int) (b xdr) {
	switch s.kind {
	case kindFixed:
		return zeros(s.max)
	case kindOpaque, kindItem:
		return str("abcde")
	case kindSequence:
		for _, field := range s.parts {
			b = append(b, sample(field, variant)...)
		}
		return b
	case kindArray:
		return cat(words(1), sample(s.parts[0], variant))
	case kindList:
		return cat(words(1), sample(s.parts[0], variant), words(0))
	case kindUnion:
		keys := slices.Sorted(maps.Keys(s.arms))
		key := keys[variant%len(keys)]
		return cat(words(key), sample(s.arms[key], variant/len(keys)))
	case kindAttrRequest:
		return words(1, 1<<4)
	case kindAttrs:
		return words(1, 1<<4, 8, 0, 0)
	}
	return words(4096)
}

func sampleOp(op int, s *shape, variant int) xdr { return cat(words(uint32(op)), sample(s, variant)) }

func TestWalkEndsWhereTheValueDoes(t *testing.T) {
	for i, p := range nfs4[3:] {
		for variant := range 32 {
			for _, s := range []*shape{p.args, p.result} {
				w := walker{Decoder: nfsproto.Decoder{Msg: sample(s, variant)}, maxIO: defaultMaxIO}
				if w.walk(s); w.Err != nil || w.Off != len(w.Msg) {
					t.Errorf("%s, variant %d: at %d of %d, %v", nfsproto.OpName(uint32(i+3)), variant, w.Off, len(w.Msg), w.Err)
				}
			}
		}
	}
}
