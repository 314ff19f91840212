package nfsbind

import (
	"encoding/binary"
	"math"
	"math/bits"
)

const (
	attrMaxRead  = 30
	attrMaxWrite = 31
)

var (
	pathname   = many(blob)
	timeToSet  = union(void, arms{1: time4})
	layoutList = array(16, word)
	retention  = seq(hyper, array(1, time4))

	// openEnded is an attribute with no bound. It comes after maxwrite, so it
	// is never stepped over.
	openEnded = unread(unbounded)
)

// attributes has the NFSv4 attributes by number.
var attributes = [...]*shape{
	0:  bitmap,                                         // supported_attrs
	1:  word,                                           // type
	2:  word,                                           // fh_expire_type
	3:  hyper,                                          // change
	4:  hyper,                                          // size
	5:  word,                                           // link_support
	6:  word,                                           // symlink_support
	7:  word,                                           // named_attr
	8:  fixed(16),                                      // fsid
	9:  word,                                           // unique_handles
	10: word,                                           // lease_time
	11: word,                                           // rdattr_error
	12: many(ace),                                      // acl
	13: word,                                           // aclsupport
	14: word,                                           // archive
	15: word,                                           // cansettime
	16: word,                                           // case_insensitive
	17: word,                                           // case_preserving
	18: word,                                           // chown_restricted
	19: fh4,                                            // filehandle
	20: hyper,                                          // fileid
	21: hyper,                                          // files_avail
	22: hyper,                                          // files_free
	23: hyper,                                          // files_total
	24: seq(pathname, many(seq(many(blob), pathname))), // fs_locations
	25: word,                                           // hidden
	26: word,                                           // homogeneous
	27: hyper,                                          // maxfilesize
	28: word,                                           // maxlink
	29: word,                                           // maxname
	30: hyper,                                          // maxread
	31: hyper,                                          // maxwrite
	32: text,                                           // mimetype
	33: word,                                           // mode
	34: word,                                           // no_trunc
	35: word,                                           // numlinks
	36: text,                                           // owner
	37: text,                                           // owner_group
	38: hyper,                                          // quota_avail_hard
	39: hyper,                                          // quota_avail_soft
	40: hyper,                                          // quota_used
	41: hyper,                                          // rawdev
	42: hyper,                                          // space_avail
	43: hyper,                                          // space_free
	44: hyper,                                          // space_total
	45: hyper,                                          // space_used
	46: word,                                           // system
	47: time4,                                          // time_access
	48: timeToSet,                                      // time_access_set
	49: time4,                                          // time_backup
	50: time4,                                          // time_create
	51: time4,                                          // time_delta
	52: time4,                                          // time_metadata
	53: time4,                                          // time_modify
	54: timeToSet,                                      // time_modify_set
	55: hyper,                                          // mounted_on_fileid
	56: time4,                                          // dir_notif_delay
	57: time4,                                          // dirent_notif_delay
	58: openEnded,                                      // dacl
	59: openEnded,                                      // sacl
	60: fixed(16),                                      // change_policy
	61: seq(word, word, text, text, word, time4),       // fs_status
	62: layoutList,                                     // fs_layout_type
	63: openEnded,                                      // layout_hint
	64: layoutList,                                     // layout_type
	65: word,                                           // layout_blksize
	66: word,                                           // layout_alignment
	67: openEnded,                                      // fs_locations_info
	68: openEnded,                                      // mdsthreshold
	69: retention,                                      // retention_get
	70: fixed(16),                                      // retention_set
	71: retention,                                      // retentevt_get
	72: fixed(16),                                      // retentevt_set
	73: hyper,                                          // retention_hold
	74: hyper,                                          // mode_set_masked
	75: bitmap,                                         // suppattr_exclcreat
	76: word,                                           // fs_charset_cap
	77: word,                                           // clone_blksize
	78: hyper,                                          // space_freed
	79: word,                                           // change_attr_type
	80: seq(hyper, opaque(4096)),                       // sec_label
	81: hyper,                                          // mode_umask
	82: word,                                           // xattr_support
	83: word,                                           // offline
	84: time4,                                          // time_deleg_access
	85: time4,                                          // time_deleg_modify
	86: seq(bitmap, bitmap, bitmap, bitmap, bitmap),    // open_arguments
}

// attrsBound bounds the values of the attributes in mask, and the mask's echo.
func attrsBound(mask []byte) int {
	bound := min(len(mask), unbounded)
	for at := 0; at < len(mask); at += 4 {
		for set := binary.BigEndian.Uint32(mask[at:]); set != 0; set &= set - 1 {
			n := int64(at)*8 + int64(bits.TrailingZeros32(set))
			if n >= int64(len(attributes)) {
				return unbounded
			}
			bound = sum(bound, attributes[n].max)
		}
	}
	return bound
}

// lowerAttrs lowers maxread and maxwrite, if they are among the values.
func lowerAttrs(mask, values []byte, limit uint32) {
	if len(mask) == 0 || limit == math.MaxUint32 {
		return
	}
	w := walker{msg: values}
	for set := binary.BigEndian.Uint32(mask); set>>attrMaxRead != 0; set &= set - 1 {
		if n := bits.TrailingZeros32(set); n != attrMaxRead && n != attrMaxWrite {
			w.walk(attributes[n])
		} else if b := w.take(8); b != nil && binary.BigEndian.Uint64(b) > uint64(limit) {
			binary.BigEndian.PutUint64(b, uint64(limit))
		}
	}
}
