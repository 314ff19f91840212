package nfsbind

import (
	"encoding/binary"
	"math"
	"math/bits"

	"github.com/xprtrdma/xprtrdma/xprt/internal/nfsproto"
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
	nfsproto.AttrSupportedAttrs:    bitmap,
	nfsproto.AttrType:              word,
	nfsproto.AttrFHExpireType:      word,
	nfsproto.AttrChange:            hyper,
	nfsproto.AttrSize:              hyper,
	nfsproto.AttrLinkSupport:       word,
	nfsproto.AttrSymlinkSupport:    word,
	nfsproto.AttrNamedAttr:         word,
	nfsproto.AttrFSID:              fixed(16),
	nfsproto.AttrUniqueHandles:     word,
	nfsproto.AttrLeaseTime:         word,
	nfsproto.AttrRdattrError:       word,
	nfsproto.AttrACL:               many(ace),
	nfsproto.AttrACLSupport:        word,
	nfsproto.AttrArchive:           word,
	nfsproto.AttrCanSetTime:        word,
	nfsproto.AttrCaseInsensitive:   word,
	nfsproto.AttrCasePreserving:    word,
	nfsproto.AttrChownRestricted:   word,
	nfsproto.AttrFileHandle:        fh4,
	nfsproto.AttrFileID:            hyper,
	nfsproto.AttrFilesAvail:        hyper,
	nfsproto.AttrFilesFree:         hyper,
	nfsproto.AttrFilesTotal:        hyper,
	nfsproto.AttrFSLocations:       seq(pathname, many(seq(many(blob), pathname))),
	nfsproto.AttrHidden:            word,
	nfsproto.AttrHomogeneous:       word,
	nfsproto.AttrMaxFileSize:       hyper,
	nfsproto.AttrMaxLink:           word,
	nfsproto.AttrMaxName:           word,
	nfsproto.AttrMaxRead:           hyper,
	nfsproto.AttrMaxWrite:          hyper,
	nfsproto.AttrMimeType:          text,
	nfsproto.AttrMode:              word,
	nfsproto.AttrNoTrunc:           word,
	nfsproto.AttrNumLinks:          word,
	nfsproto.AttrOwner:             text,
	nfsproto.AttrOwnerGroup:        text,
	nfsproto.AttrQuotaAvailHard:    hyper,
	nfsproto.AttrQuotaAvailSoft:    hyper,
	nfsproto.AttrQuotaUsed:         hyper,
	nfsproto.AttrRawDev:            hyper,
	nfsproto.AttrSpaceAvail:        hyper,
	nfsproto.AttrSpaceFree:         hyper,
	nfsproto.AttrSpaceTotal:        hyper,
	nfsproto.AttrSpaceUsed:         hyper,
	nfsproto.AttrSystem:            word,
	nfsproto.AttrTimeAccess:        time4,
	nfsproto.AttrTimeAccessSet:     timeToSet,
	nfsproto.AttrTimeBackup:        time4,
	nfsproto.AttrTimeCreate:        time4,
	nfsproto.AttrTimeDelta:         time4,
	nfsproto.AttrTimeMetadata:      time4,
	nfsproto.AttrTimeModify:        time4,
	nfsproto.AttrTimeModifySet:     timeToSet,
	nfsproto.AttrMountedOnFileID:   hyper,
	nfsproto.AttrDirNotifDelay:     time4,
	nfsproto.AttrDirentNotifDelay:  time4,
	nfsproto.AttrDACL:              openEnded,
	nfsproto.AttrSACL:              openEnded,
	nfsproto.AttrChangePolicy:      fixed(16),
	nfsproto.AttrFSStatus:          seq(word, word, text, text, word, time4),
	nfsproto.AttrFSLayoutType:      layoutList,
	nfsproto.AttrLayoutHint:        openEnded,
	nfsproto.AttrLayoutType:        layoutList,
	nfsproto.AttrLayoutBlksize:     word,
	nfsproto.AttrLayoutAlignment:   word,
	nfsproto.AttrFSLocationsInfo:   openEnded,
	nfsproto.AttrMDSThreshold:      openEnded,
	nfsproto.AttrRetentionGet:      retention,
	nfsproto.AttrRetentionSet:      fixed(16),
	nfsproto.AttrRetentEvtGet:      retention,
	nfsproto.AttrRetentEvtSet:      fixed(16),
	nfsproto.AttrRetentionHold:     hyper,
	nfsproto.AttrModeSetMasked:     hyper,
	nfsproto.AttrSuppattrExclCreat: bitmap,
	nfsproto.AttrFSCharsetCap:      word,
	nfsproto.AttrCloneBlksize:      word,
	nfsproto.AttrSpaceFreed:        hyper,
	nfsproto.AttrChangeAttrType:    word,
	nfsproto.AttrSecLabel:          seq(hyper, opaque(4096)),
	nfsproto.AttrModeUmask:         hyper,
	nfsproto.AttrXattrSupport:      word,
	nfsproto.AttrOffline:           word,
	nfsproto.AttrTimeDelegAccess:   time4,
	nfsproto.AttrTimeDelegModify:   time4,
	nfsproto.AttrOpenArguments:     seq(bitmap, bitmap, bitmap, bitmap, bitmap),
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
	w := walker{Decoder: nfsproto.Decoder{Msg: values}}
	for set := binary.BigEndian.Uint32(mask); set>>nfsproto.AttrMaxRead != 0; set &= set - 1 {
		if n := bits.TrailingZeros32(set); n != nfsproto.AttrMaxRead && n != nfsproto.AttrMaxWrite {
			w.walk(attributes[n])
		} else if b := w.Take(8); b != nil && binary.BigEndian.Uint64(b) > uint64(limit) {
			binary.BigEndian.PutUint64(b, uint64(limit))
		}
	}
}
