package krb5

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/subtle"
	"encoding/binary"
	"fmt"
	"hash"
	"slices"
	"sync"

	"github.com/oiweiwei/gokrb5.fork/v9/crypto"
	"github.com/oiweiwei/gokrb5.fork/v9/iana/etypeID"
	"github.com/oiweiwei/gokrb5.fork/v9/types"
)

// The Kerberos library derives its keys anew for each message, and copies the message
// several times. So it only derives them here, once, and the standard library's ciphers
// do the rest in place.

// An enctype is AES in CBC mode with ciphertext stealing, and a truncated HMAC.
type enctype struct {
	id      int32
	keyLen  int
	macLen  int
	newHash func() hash.Hash

	// macsCiphertext is set for RFC 8009. In RFC 3962 the HMAC is of the plaintext.
	macsCiphertext bool
}

// enctypes are in MIT's order of preference.
var enctypes = []enctype{
	{etypeID.AES256_CTS_HMAC_SHA1_96, 32, 12, sha1.New, false},
	{etypeID.AES128_CTS_HMAC_SHA1_96, 16, 12, sha1.New, false},
	{etypeID.AES256_CTS_HMAC_SHA384_192, 32, 24, sha512.New384, true},
	{etypeID.AES128_CTS_HMAC_SHA256_128, 16, 16, sha256.New, true},
}

// enctypeOf returns a key's enctype, or an error unless it is a whole AES key.
func enctypeOf(key types.EncryptionKey) (*enctype, error) {
	for i, e := range enctypes {
		if e.id == key.KeyType && e.keyLen == len(key.KeyValue) {
			return &enctypes[i], nil
		}
	}
	return nil, fmt.Errorf("a key of enctype %d is no AES key; give the principals AES keys, since DES and RC4 are off", key.KeyType)
}

func (e *enctype) newKey() types.EncryptionKey {
	key := types.EncryptionKey{KeyType: e.id, KeyValue: make([]byte, e.keyLen)}
	rand.Read(key.KeyValue)
	return key
}

const (
	blockLen = aes.BlockSize
	stride   = 1024
)

// A keySet has the keys for one direction of a context.
type keySet struct {
	*enctype
	workers sync.Pool
}

// A worker has the state with which one goroutine at a time uses a keySet.
type worker struct {
	block               cipher.Block
	encrypter           cbcMode
	checksum, integrity hash.Hash
	sum                 [sha512.Size384]byte
	spare               [blockLen]byte
	chain               [blockLen + stride]byte // see decrypt
}

// A cbcMode is what package cipher's CBC encrypter is. Setting the IV saves making one
// for each message.
type cbcMode interface {
	cipher.BlockMode
	SetIV([]byte)
}

var zeroIV [blockLen]byte

// newKeySet derives the keys for two key usages (RFC 3961, section 5.3).
func newKeySet(key types.EncryptionKey, sealUsage, signUsage uint32) (*keySet, error) {
	e, err := enctypeOf(key)
	if err != nil {
		return nil, err
	}
	library, err := crypto.GetEtype(e.id)
	if err != nil {
		return nil, err
	}
	derive := func(usage uint32, kind byte) (derived []byte) {
		if err == nil {
			derived, err = library.DeriveKey(key.KeyValue, append(binary.BigEndian.AppendUint32(nil, usage), kind))
		}
		return derived
	}
	kc, ke, ki := derive(signUsage, 0x99), derive(sealUsage, 0xaa), derive(sealUsage, 0x55)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(ke)
	if err != nil {
		return nil, err
	}
	k := &keySet{enctype: e}
	k.workers.New = func() any { return newWorker(block, hmac.New(e.newHash, kc), hmac.New(e.newHash, ki)) }
	return k, nil
}

func newWorker(block cipher.Block, checksum, integrity hash.Hash) *worker {
	return &worker{
		block:     block,
		encrypter: cipher.NewCBCEncrypter(block, zeroIV[:]).(cbcMode),
		checksum:  checksum,
		integrity: integrity,
	}
}

// mac returns the truncated HMAC of a sealed message's text.
func (k *keySet) mac(w *worker, text []byte) []byte {
	w.integrity.Reset()
	if k.macsCiphertext {
		w.integrity.Write(zeroIV[:])
	}
	w.integrity.Write(text)
	return w.integrity.Sum(w.sum[:0])[:k.macLen]
}

// seal encrypts b in place. It has a confounder of one block, the message, and the
// room for the HMAC.
func (k *keySet) seal(b []byte) {
	w := k.workers.Get().(*worker)
	defer k.workers.Put(w)
	text, mac := b[:len(b)-k.macLen], b[len(b)-k.macLen:]
	if k.macsCiphertext {
		w.encrypt(text)
		copy(mac, k.mac(w, text))
	} else {
		copy(mac, k.mac(w, text))
		w.encrypt(text)
	}
}

// open undoes seal, and reports whether b was genuine. It has at least a block and
// an HMAC.
func (k *keySet) open(b []byte) bool {
	w := k.workers.Get().(*worker)
	defer k.workers.Put(w)
	text, mac := b[:len(b)-k.macLen], b[len(b)-k.macLen:]
	if !k.macsCiphertext {
		w.decrypt(text)
	}
	if !hmac.Equal(mac, k.mac(w, text)) {
		return false
	}
	if k.macsCiphertext {
		w.decrypt(text)
	}
	return true
}

// encrypt is CBC with ciphertext stealing (RFC 3962, section 5), in place: as if the
// last block were padded with zeros, but with the last two blocks exchanged and the
// result cut to the length of the text.
func (w *worker) encrypt(text []byte) {
	if len(text) == blockLen {
		w.block.Encrypt(text, text)
		return
	}
	whole := (len(text) - 1) / blockLen * blockLen
	w.encrypter.SetIV(zeroIV[:])
	w.encrypter.CryptBlocks(text[:whole], text[:whole])

	before, last := text[whole-blockLen:whole], text[whole:]
	copy(w.spare[:], before)
	subtle.XORBytes(before, before, last)
	w.block.Encrypt(before, before)
	copy(last, w.spare[:])
}

// decrypt undoes encrypt.
func (w *worker) decrypt(text []byte) {
	if len(text) == blockLen {
		w.block.Decrypt(text, text)
		return
	}
	whole := (len(text) - 1) / blockLen * blockLen
	before, last := text[whole-blockLen:whole], text[whole:]
	// This gives the padded last block XORed with the ciphertext before it, so the
	// padding's place holds the bytes of that ciphertext which were cut off.
	w.block.Decrypt(w.spare[:], before)
	copy(before, w.spare[:])
	copy(before, last)
	subtle.XORBytes(last, last, w.spare[:])

	// The rest is plain CBC. XORing many blocks at once with the ciphertext before each
	// takes a fifth less time than package cipher, which does one at a time.
	clear(w.chain[:blockLen])
	for part := range slices.Chunk(text[:whole], stride) {
		copy(w.chain[blockLen:], part)
		for at := 0; at < len(part); at += blockLen {
			w.block.Decrypt(part[at:], part[at:])
		}
		subtle.XORBytes(part, part, w.chain[:len(part)])
		copy(w.chain[:blockLen], w.chain[len(part):])
	}
}
