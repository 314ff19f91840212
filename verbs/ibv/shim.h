// What cgo cannot say, or would need many calls for: macros, unions, and the
// loops that post a chain or poll a batch. No function keeps a pointer that it
// is given. Those that return an int return 0 or an errno value.

#ifndef XPRTRDMA_SHIM_H
#define XPRTRDMA_SHIM_H

#include <errno.h>
#include <stdint.h>
#include <string.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

enum {
	XR_BATCH = 64,       // requests in one post, and completions in one poll
	XR_MAX_SGE = 16,     // in one request
	XR_BATCH_SGES = 128, // in one post
};

// An xr_send is a send request with no union and no pointer, so that it can
// lie in Go's memory. Its SGEs follow those of the request before it.
struct xr_send {
	uint64_t id;
	uint64_t addr;    // remote, or a window's
	uint64_t operand; // an atomic's compare_add, or a window's length
	uint64_t swap;
	uintptr_t handle; // a struct ibv_mw, or a struct ibv_ah
	uintptr_t parent; // a window's struct ibv_mr
	uint32_t opcode, flags, sges;
	uint32_t key;    // remote, to invalidate, to bind, or a Q_Key
	uint32_t imm;    // in host order
	uint32_t access; // a window's
	uint32_t qpn;    // a datagram's destination
};

struct xr_recv {
	uint64_t id;
	struct ibv_sge sge;
	uint32_t sges;
};

// Most verbs return an errno value, but siw's is negative, and some return -1.
static inline int xr_errno(int rc) { return rc == -1 && errno ? errno : rc < 0 ? -rc : rc; }

static inline void xr_fill_send(struct ibv_send_wr *w, const struct xr_send *s)
{
	switch (s->opcode) {
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		w->wr.atomic.remote_addr = s->addr;
		w->wr.atomic.rkey = s->key;
		w->wr.atomic.compare_add = s->operand;
		w->wr.atomic.swap = s->swap;
		return;
	case IBV_WR_BIND_MW:
		w->bind_mw.mw = (struct ibv_mw *)s->handle;
		w->bind_mw.rkey = s->key;
		w->bind_mw.bind_info.mr = (struct ibv_mr *)s->parent;
		w->bind_mw.bind_info.addr = s->addr;
		w->bind_mw.bind_info.length = s->operand;
		w->bind_mw.bind_info.mw_access_flags = s->access;
		return;
	case IBV_WR_LOCAL_INV:
	case IBV_WR_SEND_WITH_INV:
		w->invalidate_rkey = s->key;
		w->wr.rdma.rkey = s->key; // where siw looks for it
		return;
	case IBV_WR_SEND_WITH_IMM:
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		w->imm_data = htobe32(s->imm);
		break;
	}
	if (s->handle) {
		w->wr.ud.ah = (struct ibv_ah *)s->handle;
		w->wr.ud.remote_qpn = s->qpn;
		w->wr.ud.remote_qkey = s->key;
	} else {
		w->wr.rdma.remote_addr = s->addr;
		w->wr.rdma.rkey = s->key;
	}
}

// xr_post_send posts n requests. Drivers read a window's current key from
// mw->rkey and never update it, so that is done here. A window must therefore
// be bound at most once in a call.
static inline int xr_post_send(struct ibv_qp *qp, const struct xr_send *s, int n, struct ibv_sge *sge)
{
	struct ibv_send_wr wr[XR_BATCH], *bad;
	// irdma takes the first SGE of a Write or Read even if there are none, and
	// cxgb4 looks at its length, so an empty list must be neither stale nor NULL.
	struct ibv_sge none = {0};

	memset(wr, 0, n * sizeof(*wr));
	for (int i = 0; i < n; i++) {
		wr[i].wr_id = s[i].id;
		wr[i].next = i + 1 < n ? &wr[i + 1] : NULL;
		wr[i].opcode = s[i].opcode;
		wr[i].send_flags = s[i].flags;
		wr[i].sg_list = s[i].sges ? sge : &none;
		wr[i].num_sge = s[i].sges;
		sge += s[i].sges;
		xr_fill_send(&wr[i], &s[i]);
	}
	// cxgb4 fuses a chain of one Write and one Send of 16 bytes, and then
	// overlooks that the Write is inline and has no local key.
	int apart = n == 2 && wr[0].opcode == IBV_WR_RDMA_WRITE && (wr[0].send_flags & IBV_SEND_INLINE) &&
		    wr[1].sg_list->length == 16;
	if (apart)
		wr[0].next = NULL;
	int rc = xr_errno(ibv_post_send(qp, wr, &bad));
	if (apart && !rc)
		rc = xr_errno(ibv_post_send(qp, &wr[1], &bad));
	for (int i = 0; i < n; i++)
		if (s[i].opcode == IBV_WR_BIND_MW)
			wr[i].bind_mw.mw->rkey = s[i].key;
	return rc;
}

static inline int xr_post_recv(struct ibv_qp *qp, struct xr_recv *r, int n)
{
	struct ibv_recv_wr wr[XR_BATCH], *bad;

	for (int i = 0; i < n; i++)
		wr[i] = (struct ibv_recv_wr){
			.wr_id = r[i].id,
			.next = i + 1 < n ? &wr[i + 1] : NULL,
			.sg_list = &r[i].sge,
			.num_sge = r[i].sges,
		};
	return xr_errno(ibv_post_recv(qp, wr, &bad));
}

// xr_poll returns the number of completions, or minus an errno value. If arm
// is set, it first takes the channel's event and arms the queue again. So the
// queue is always armed or has an event waiting, and a caller that gets fewer
// than XR_BATCH completions may sleep on the channel.
static inline int xr_poll(struct ibv_cq *cq, struct ibv_wc *wc, int arm)
{
	struct ibv_cq *fired;
	void *context;

	if (arm) {
		if (!ibv_get_cq_event(cq->channel, &fired, &context)) {
			ibv_ack_cq_events(fired, 1);
			int rc = xr_errno(ibv_req_notify_cq(cq, 0));
			if (rc)
				return -rc;
		} else if (errno != EAGAIN) {
			return -EIO;
		}
	}
	int n = ibv_poll_cq(cq, XR_BATCH, wc);
	return n < 0 ? -EIO : n;
}

static inline struct ibv_mr *xr_reg_mr(struct ibv_pd *pd, uintptr_t addr, size_t length, unsigned access)
{
	return ibv_reg_mr(pd, (void *)addr, length, access);
}

static inline int xr_query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr)
{
	return xr_errno(ibv_query_port(context, port, attr));
}

// xr_find_gid finds the index of a RoCEv2 GID on a port.
static inline int xr_find_gid(struct ibv_context *context, uint8_t port, const uint8_t *gid, uint8_t *index)
{
	struct ibv_port_attr attr;
	struct ibv_gid_entry entry;
	int rc = xr_query_port(context, port, &attr);

	for (int i = 0; !rc && i < attr.gid_tbl_len && i <= UINT8_MAX; i++)
		if (!ibv_query_gid_ex(context, port, i, &entry, 0) && entry.gid_type == IBV_GID_TYPE_ROCE_V2 &&
		    !memcmp(entry.gid.raw, gid, sizeof(entry.gid))) {
			*index = i;
			return 0;
		}
	return rc ? rc : EADDRNOTAVAIL;
}

// An xr_cm_event is a copy of an event, which outlives its acknowledgement.
struct xr_cm_event {
	struct rdma_cm_id *id, *listener;
	int kind, status;
	uint8_t responder_resources, initiator_depth, rnr_retry, length;
	uint8_t data[UINT8_MAX];
};

static inline int xr_get_cm_event(struct rdma_event_channel *channel, struct xr_cm_event *out)
{
	struct rdma_cm_event *e;

	errno = 0;
	if (rdma_get_cm_event(channel, &e))
		return errno;
	const struct rdma_conn_param *p = &e->param.conn;
	*out = (struct xr_cm_event){
		.id = e->id,
		.listener = e->listen_id,
		.kind = e->event,
		// Where a step of librdmacm's own has failed, the reason is in errno.
		.status = e->status == -1 && errno ? -errno : e->status,
		.responder_resources = p->responder_resources,
		.initiator_depth = p->initiator_depth,
		.rnr_retry = p->rnr_retry_count,
		.length = p->private_data ? p->private_data_len : 0,
	};
	if (out->length)
		memcpy(out->data, p->private_data, out->length);
	rdma_ack_cm_event(e);
	return 0;
}

static inline int xr_connect(struct rdma_cm_id *id, int passive, struct rdma_conn_param param, const void *data)
{
	param.private_data = data;
	return (passive ? rdma_accept(id, &param) : rdma_connect(id, &param)) ? errno : 0;
}

// xr_get_async_event takes and acknowledges an event. qpn is the number of the
// queue pair that it is about, or 0.
static inline int xr_get_async_event(struct ibv_context *context, int *kind, uint32_t *qpn)
{
	struct ibv_async_event e;

	if (ibv_get_async_event(context, &e))
		return errno ? errno : EIO;
	*kind = e.event_type;
	*qpn = 0;
	if (e.event_type == IBV_EVENT_QP_FATAL || e.event_type == IBV_EVENT_QP_REQ_ERR ||
	    e.event_type == IBV_EVENT_QP_ACCESS_ERR)
		*qpn = e.element.qp->qp_num;
	ibv_ack_async_event(&e);
	return 0;
}

#endif
