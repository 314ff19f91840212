package krb5

import (
	"bytes"
	"crypto/aes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/oiweiwei/gokrb5.fork/v9/crypto"
	"github.com/oiweiwei/gokrb5.fork/v9/gssapi"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/keyusage"
	"github.com/oiweiwei/gokrb5.fork/v9/types"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func unhex(s string) []byte { return must(hex.DecodeString(s)) }

func counting(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i)
	}
	return b
}

// RFC 3962, appendix B.
func TestCiphertextStealingVectors(t *testing.T) {
	const text = "I would like the General Gau's Chicken, please, and wonton soup."
	w := newWorker(must(aes.NewCipher([]byte("chicken teriyaki"))), nil, nil)
	for _, want := range []string{
		"c6353568f2bf8cb4d8a580362da7ff7f97",
		"fc00783e0efdb2c1d445d4c8eff7ed2297687268d6ecccc0c07b25e25ecfe5",
		"39312523a78662d5be7fcbcc98ebf5a897687268d6ecccc0c07b25e25ecfe584",
		"97687268d6ecccc0c07b25e25ecfe584b3fffd940c16a18c1b5549d2f838029e39312523a78662d5be7fcbcc98ebf5",
		"97687268d6ecccc0c07b25e25ecfe5849dad8bbb96c4cdc03bc103e1a194bbd839312523a78662d5be7fcbcc98ebf5a8",
		"97687268d6ecccc0c07b25e25ecfe58439312523a78662d5be7fcbcc98ebf5a84807efe836ee89a526730dbc2f7bc8409dad8bbb96c4cdc03bc103e1a194bbd8",
	} {
		b := []byte(text[:len(want)/2])
		if w.encrypt(b); hex.EncodeToString(b) != want {
			t.Errorf("%d bytes encrypt to %x, want %s", len(b), b, want)
		}
		if w.decrypt(b); string(b) != text[:len(b)] {
			t.Errorf("%d bytes decrypt to %q", len(b), b)
		}
	}
}

// RFC 8009, appendix A, whose key usage is 2 and whose plaintexts count from 0.
func TestSHA2Vectors(t *testing.T) {
	for _, v := range []struct {
		enctype       int32
		key, checksum string
		sealed        map[string]string // by confounder
	}{
		{19, "3705d96080c17728a0e800eab6e0d23c", "d78367186643d67b411cba9139fc1dee", map[string]string{
			"7e5895eaf2672435bad817f545a37148": "ef85fb890bb8472f4dab20394dca781dad877eda39d50c870c0d5a0a8e48c718",
			"7bca285e2fd4130fb55b1a5c83bc5b24": "84d7f30754ed987bab0bf3506beb09cfb55402cef7e6877ce99e247e52d16ed4421dfdf8976c",
			"56ab21713ff62c0a1457200f6fa9948f": "3517d640f50ddc8ad3628722b3569d2ae07493fa8263254080ea65c1008e8fc295fb4852e7d83e1e7c48c37eebe6b0d3",
			"a7a4e29a4728ce10664fb64e49ad3fac": "720f73b18d9859cd6ccb4346115cd336c70f58edc0c4437c5573544c31c813bce1e6d072c186b39a413c2f92ca9b8334a287ffcbfc",
		}},
		{20, "6d404d37faf79f9df0d33568d320669800eb4836472ea8a026d16b7182460c52", "45ee791567eefca37f4ac1e0222de80d43c3bfa06699672a", map[string]string{
			"f764e9fa15c276478b2c7d0c4e5f58e4": "41f53fa5bfe7026d91faf9be959195a058707273a96a40f0a01960621ac612748b9bbfbe7eb4ce3c",
			"b80d3251c1f6471494256ffe712d0b9a": "4ed7b37c2bcac8f74f23c1cf07e62bc7b75fb3f637b9f559c7f664f69eab7b6092237526ea0d1f61cb20d69d10f2",
			"53bf8a0d105265d4e276428624ce5e63": "bc47ffec7998eb91e8115cf8d19dac4bbbe2e163e87dd37f49beca92027764f68cf51f14d798c2273f35df574d1f932e40c4ff255b36a266",
			"763e65367e864f02f55153c7e3b58af1": "40013e2df58e8751957d2878bcd2d6fe101ccfd556cb1eae79db3c3ee86429f2b2a602ac86fef6ecb647d6295fae077a1feb517508d2c16b4192e01f62",
		}},
	} {
		k := must(newKeySet(types.EncryptionKey{KeyType: v.enctype, KeyValue: unhex(v.key)}, 2, 2))
		checksum := k.workers.Get().(*worker).checksum
		checksum.Write(counting(21))
		if got := checksum.Sum(nil)[:k.macLen]; !bytes.Equal(got, unhex(v.checksum)) {
			t.Errorf("enctype %d: the checksum is %x, want %s", v.enctype, got, v.checksum)
		}
		for confounder, want := range v.sealed {
			text := append(unhex(confounder), counting(len(want)/2-blockLen-k.macLen)...)
			b := slices.Concat(text, make([]byte, k.macLen))
			if k.seal(b); !bytes.Equal(b, unhex(want)) {
				t.Errorf("enctype %d: sealed to %x, want %s", v.enctype, b, want)
			}
			if !k.open(b) || !bytes.HasPrefix(b, text) {
				t.Errorf("enctype %d: %s opens to %x", v.enctype, want, b)
			}
		}
	}
}

// pair returns both ends of a context with a fixed key.
func pair(e enctype) (key types.EncryptionKey, initiator, acceptor *secContext) {
	key = types.EncryptionKey{KeyType: e.id, KeyValue: counting(e.keyLen)}
	return key, must(newContext(key, acceptorSubkey, 7, time.Time{})), must(newContext(key, sentByAcceptor|acceptorSubkey, 9, time.Time{}))
}

func wrap(c *secContext, msg []byte) []byte {
	_, front, back := c.Sizes()
	token := slices.Concat(make([]byte, front), msg, make([]byte, back))
	c.Wrap(token)
	return token
}

func unwrap(c *secContext, token []byte) ([]byte, error) {
	token = slices.Clone(token)
	n, err := c.Unwrap(token)
	if err != nil {
		return nil, err
	}
	_, front, _ := c.Sizes()
	return token[front:][:n], nil
}

func eachEnctype(t *testing.T, test func(*testing.T, enctype)) {
	for _, e := range enctypes {
		t.Run(fmt.Sprint(e.id), func(t *testing.T) { test(t, e) })
	}
}

// RFC 4121 has no vectors, so the Kerberos library, which shares no code with ours but
// the derivation of keys, is the judge of whole tokens.
func TestTokensAgreeWithTheLibrary(t *testing.T) {
	eachEnctype(t, func(t *testing.T, e enctype) {
		key, initiator, acceptor := pair(e)
		for size := range 100 {
			if size >= 70 {
				size += 2*stride - 120 // across the strides of decrypt
			}
			msg := counting(size)
			var mic gssapi.MICToken
			if err := mic.Unmarshal(initiator.AppendMIC(nil, msg[:size/2], msg[size/2:]), false); err != nil {
				t.Fatal(err)
			}
			mic.Payload = msg
			if ok, err := mic.Verify(key, keyusage.GSSAPI_INITIATOR_SIGN); !ok {
				t.Fatalf("the library refuses our MIC of %d bytes: %v", size, err)
			}

			token := wrap(acceptor, msg)
			text, err := crypto.DecryptMessage(token[headerLen:], key, keyusage.GSSAPI_ACCEPTOR_SEAL)
			if err != nil || !bytes.Equal(text, slices.Concat(msg, token[:headerLen])) {
				t.Fatalf("the library opens our token of %d bytes to %x, %v", size, text, err)
			}

			// This one has filler and is rotated, by more than its length for some sizes.
			filler, rotation := size%5, size*3
			header := []byte{5, 4, sealed | acceptorSubkey, 0xff, 0, byte(filler), 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}
			body := must(crypto.GetEncryptedData(slices.Concat(msg, make([]byte, filler), header), key, keyusage.GSSAPI_INITIATOR_SEAL, 0)).Cipher
			binary.BigEndian.PutUint16(header[rotationAt:], uint16(rotation))
			cut := len(body) - rotation%len(body)
			if got, err := unwrap(acceptor, slices.Concat(header, body[cut:], body[:cut])); err != nil || !bytes.Equal(got, msg) {
				t.Fatalf("we open the library's token of %d bytes to %x, %v", size, got, err)
			}
		}
	})
}

func TestEveryFlippedBitOfATokenIsRefused(t *testing.T) {
	eachEnctype(t, func(t *testing.T, e enctype) {
		_, initiator, acceptor := pair(e)
		msg := counting(21)
		mic, token := initiator.AppendMIC(nil, msg), wrap(initiator, msg)
		verify := func() error { return acceptor.VerifyMIC(mic, msg) }
		open := func() error {
			_, err := unwrap(acceptor, token)
			return err
		}
		for _, c := range []struct {
			bytes []byte
			check func() error
		}{{mic, verify}, {msg, verify}, {token, open}} {
			if err := c.check(); err != nil {
				t.Fatal(err)
			}
			for bit := range 8 * len(c.bytes) {
				c.bytes[bit/8] ^= 1 << (bit % 8)
				if c.check() == nil {
					t.Errorf("bit %d of %x passes", bit, c.bytes)
				}
				c.bytes[bit/8] ^= 1 << (bit % 8)
			}
		}
		if _, err := unwrap(initiator, token); err == nil || initiator.VerifyMIC(mic, msg) == nil {
			t.Error("a token passes when it is sent back to its sender")
		}
	})
}

func FuzzMessageToken(f *testing.F) {
	var acceptors []*secContext
	for _, e := range enctypes {
		_, initiator, acceptor := pair(e)
		acceptors = append(acceptors, acceptor)
		f.Add(wrap(initiator, []byte("message")))
		f.Add(initiator.AppendMIC(nil, []byte("message")))
	}
	f.Fuzz(func(t *testing.T, token []byte) {
		for _, c := range acceptors {
			if msg, err := unwrap(c, token); err == nil && string(msg) != "message" {
				t.Errorf("%x opens to %q", token, msg)
			}
			if c.VerifyMIC(token, []byte("another")) == nil {
				t.Errorf("%x signs a message that nobody has signed", token)
			}
		}
	})
}
