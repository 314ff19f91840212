// The stand-in for libibverbs and a card.

#include "standin.h"

#include "drivers.h"

#undef ibv_query_port

atomic_bool standin_lock;
char standin_fault[64];
const struct driver *driver;
struct ibv_context standin_context;

static struct ibv_device device;
static struct qp *all_qps;

// Counts and costs.

enum { PAGE = 4096, HEADER = 512 };

static struct standin_counts counts;
static struct standin_costs costs;

static void count(struct standin_counts *out)
{
	LOCKED;
	*out = counts;
}

static void charge(const struct standin_costs *in)
{
	LOCKED;
	costs = *in;
	counts.peak_bytes = counts.mr_bytes + counts.queue_bytes;
}

static void set_fault(const char *name)
{
	LOCKED;
	snprintf(standin_fault, sizeof(standin_fault), "%s", name);
}

struct standin_meter standin_meter = {count, charge, set_fault};

// pin adds bytes to a count of locked memory, if the limit has room for them.
static bool pin(int64_t *account, int64_t bytes)
{
	int64_t total = counts.mr_bytes + counts.queue_bytes + bytes;

	if (costs.memlock && total > costs.memlock)
		return errno = ENOMEM, false;
	*account += bytes;
	if (total > counts.peak_bytes)
		counts.peak_bytes = total;
	return true;
}

static int64_t pages_of(uint64_t addr, uint64_t length) { return (addr % PAGE + length + PAGE - 1) / PAGE * PAGE; }

static uint32_t power_of_two(uint32_t n) { return n < 2 ? 1 : 1u << (32 - __builtin_clz(n - 1)); }

static int64_t nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// take_time spins for so long, and then sleeps as a driver does. The lock is not held.
static void take_time(int64_t spin_ns)
{
	struct timespec left = {costs.wait_ns / 1000000000, costs.wait_ns % 1000000000};

	if (spin_ns)
		for (int64_t end = nanoseconds() + spin_ns; nanoseconds() < end;) {}
	while (costs.wait_ns && nanosleep(&left, &left)) {}
}

// Keys. A key is an index and a tag, and the lowest free index is the next used.

struct key {
	uint32_t key;
	bool used, window, valid;
	struct ibv_pd *pd;
	struct qp *qp; // that has bound the window
	uint64_t addr, length;
	unsigned access;
};

enum { MAX_KEYS = 1 << 16 };
static struct key keys[MAX_KEYS];
static uint32_t lowest_free = 16;

static struct key *new_key(struct ibv_pd *pd, bool window)
{
	uint32_t i = lowest_free;

	while (keys[i].used)
		if (++i == MAX_KEYS)
			misuse("keys have leaked");
	lowest_free = i;
	uint8_t tag = keys[i].key + !driver->keys_recur;
	keys[i] = (struct key){.key = i << 8 | tag, .used = true, .window = window, .valid = !window, .pd = pd};
	return &keys[i];
}

static struct key *key_at(uint32_t key) { return &keys[(key >> 8) % MAX_KEYS]; }

static void free_key(uint32_t key)
{
	key_at(key)->used = key_at(key)->valid = false;
	if (key >> 8 < lowest_free)
		lowest_free = key >> 8;
}

static bool allows(struct qp *qp, uint32_t key, uint64_t addr, uint64_t length, unsigned access)
{
	struct key *k = key_at(key);

	return !length || (k->valid && k->key == key && k->pd == qp->ibv.pd && (!k->window || k->qp == qp) &&
			   (k->access & access) == access && addr >= k->addr && length <= k->length &&
			   addr - k->addr <= k->length - length);
}

static bool invalidate(struct qp *qp, uint32_t key)
{
	struct key *k = key_at(key);
	bool bound = k->window && k->valid && k->key == key && k->qp == qp;

	if (bound)
		k->valid = false;
	return bound;
}

// Completion queues.

// Polling a send request's completion frees its slot, and those of the silent ones before it.
struct cqe {
	struct ibv_wc wc;
	struct qp *sender;
	int slots;
};

struct cq {
	struct ibv_cq ibv;
	bool armed;
	_Atomic unsigned head, tail;
	_Atomic int64_t empty_polls; // that took no lock, and are not yet in the counts
	struct cqe ring[];
};

struct channel {
	struct ibv_comp_channel ibv;
	struct ibv_cq *cq;
};

static void complete(struct qp *qp, struct ibv_wc wc, int slots)
{
	struct cq *cq = (struct cq *)qp->ibv.send_cq;

	if (cq->tail - cq->head == cq->ibv.cqe)
		misuse("a completion queue has overflowed");
	cq->ring[cq->tail % cq->ibv.cqe] = (struct cqe){wc, qp, slots};
	atomic_store_explicit(&cq->tail, cq->tail + 1, memory_order_release);
	if (cq->armed)
		counts.interrupts++, eventfd_write(cq->ibv.channel->fd, 1);
	cq->armed = false;
}

static int poll_cq(struct ibv_cq *ibv, int max, struct ibv_wc *wc)
{
	struct cq *cq = (struct cq *)ibv;
	int n = 0;

	if (cq->head == cq->tail)
		return atomic_fetch_add(&cq->empty_polls, 1), 0;
	LOCKED;
	for (; n < max && cq->head + n != cq->tail; n++) {
		struct cqe *e = &cq->ring[(cq->head + n) % ibv->cqe];
		wc[n] = e->wc;
		if (e->sender)
			e->sender->nsends -= e->slots;
	}
	int64_t empty = atomic_exchange(&cq->empty_polls, 0);

	cq->head += n;
	counts.polls += 1 + empty, counts.empty_polls += empty, counts.completions += n;
	return n;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited)
{
	LOCKED;
	INJECT(errno);
	((struct cq *)cq)->armed = true;
	return 0;
}

// Work requests.

struct work {
	struct work *next;
	struct ibv_send_wr wr; // of a Receive, only the ID and the buffers
	struct ibv_sge sges[32];
	uint32_t length, window_key;
	char copy[512]; // of inline data
};

static struct work *spare_work;

static struct work *append(struct work **first, struct work **last, uint64_t id, struct ibv_sge *sges, int n)
{
	struct work *w = spare_work ? spare_work : calloc(1, sizeof(*w));

	spare_work = w->next;
	w->next = NULL, w->length = 0;
	w->wr.wr_id = id, w->wr.num_sge = n, w->wr.send_flags = 0;
	for (int i = 0; i < n; i++) {
		w->sges[i] = sges[i];
		w->length += sges[i].length;
	}
	*(*first ? &(*last)->next : first) = w;
	return *last = w;
}

static void drop_first(struct work **list)
{
	struct work *w = *list;

	*list = w->next;
	w->next = spare_work, spare_work = w;
}

static void end_send(struct qp *qp, enum ibv_wc_status status)
{
	struct ibv_send_wr *wr = &qp->sends->wr;

	qp->silent++;
	if (status || wr->send_flags & IBV_SEND_SIGNALED) {
		complete(qp, (struct ibv_wc){.wr_id = wr->wr_id, .status = status}, qp->silent);
		qp->silent = 0;
	}
	drop_first(&qp->sends);
}

static void end_recv(struct qp *qp, struct ibv_wc wc)
{
	wc.wr_id = qp->recvs->wr.wr_id;
	complete(qp, wc, 0);
	drop_first(&qp->recvs);
	qp->nrecvs--;
}

void fail_qp(struct qp *qp)
{
	qp->ibv.state = IBV_QPS_ERR;
	while (qp->sends)
		end_send(qp, IBV_WC_WR_FLUSH_ERR);
	while (qp->recvs)
		end_recv(qp, (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR});
}

static bool owns_buffers(struct qp *qp, struct work *w, unsigned access)
{
	for (int i = 0; i < w->wr.num_sge && !(w->wr.send_flags & IBV_SEND_INLINE); i++)
		if (!allows(qp, w->sges[i].lkey, w->sges[i].addr, w->sges[i].length, access))
			return false;
	return true;
}

// move copies a request's buffers to flat memory, or with in set the other way.
static void move(struct work *w, uint64_t flat, bool in)
{
	for (struct ibv_sge *s = w->sges; s < w->sges + w->wr.num_sge; flat += s++->length)
		memmove((void *)(in ? s->addr : flat), (void *)(in ? flat : s->addr),
			costs.headers_only && s->length > HEADER ? HEADER : s->length);
}

enum { MUST_WAIT = -1 };

// refused fails the peer, as its card does when it turns a request down.
static int refused(struct qp *peer, enum ibv_wc_status status)
{
	fail_qp(peer);
	return status;
}

static int deliver(struct qp *qp, struct qp *peer, struct work *w, uint32_t offset)
{
	enum ibv_wr_opcode op = w->wr.opcode;
	struct ibv_wc wc = {.opcode = IBV_WC_RECV, .byte_len = offset + w->length, .src_qp = qp->ibv.qp_num};
	struct work *r = peer->recvs;

	if (op == IBV_WR_RDMA_WRITE_WITH_IMM) {
		wc.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
	} else if (wc.byte_len > r->length || !owns_buffers(peer, r, IBV_ACCESS_LOCAL_WRITE)) {
		end_recv(peer, (struct ibv_wc){.status = wc.byte_len > r->length ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR});
		return refused(peer, IBV_WC_REM_INV_REQ_ERR);
	} else {
		move(w, r->sges[0].addr + offset, false);
	}
	if (op == IBV_WR_SEND_WITH_INV) {
		if (!invalidate(peer, w->wr.invalidate_rkey))
			return refused(peer, IBV_WC_REM_ACCESS_ERR);
		wc.wc_flags = IBV_WC_WITH_INV;
	} else if (op != IBV_WR_SEND) {
		wc.wc_flags = IBV_WC_WITH_IMM;
	}
	wc.imm_data = w->wr.imm_data;
	end_recv(peer, wc);
	return 0;
}

// A datagram is lost if it finds no Receive. The sender's IPv4 address ends up at
// byte 32, and every queue pair has the same.
static int run_datagram(struct qp *qp, struct work *w)
{
	for (struct qp *to = all_qps; to; to = to->next)
		if (to->ibv.qp_num == w->wr.wr.ud.remote_qpn && to->qkey == w->wr.wr.ud.remote_qkey && to->recvs) {
			memcpy((char *)to->recvs->sges[0].addr + 32, &w->wr.wr.ud.ah->handle, 4);
			deliver(qp, to, w, 40);
		}
	return 0;
}

static int run_bind(struct qp *qp, struct work *w)
{
	struct ibv_mw_bind_info *info = &w->wr.bind_mw.bind_info;
	struct key *k = key_at(w->window_key);

	if (k->valid || k->key != w->window_key || !allows(qp, info->mr->lkey, info->addr, info->length, IBV_ACCESS_MW_BIND))
		return IBV_WC_MW_BIND_ERR;
	*k = (struct key){w->wr.bind_mw.rkey, true, true, true, k->pd, qp, info->addr, info->length, info->mw_access_flags};
	return 0;
}

static int run_atomic(struct qp *peer, struct work *w)
{
	typeof(w->wr.wr.atomic) *a = &w->wr.wr.atomic;
	uint64_t *word = (uint64_t *)a->remote_addr;

	if (!allows(peer, a->rkey, a->remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC))
		return refused(peer, IBV_WC_REM_ACCESS_ERR);
	move(w, a->remote_addr, true);
	if (w->wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		*word += a->compare_add;
	else if (*word == a->compare_add)
		*word = a->swap;
	return 0;
}

// run_request returns a request's status, or MUST_WAIT.
static int run_request(struct qp *qp, struct work *w)
{
	enum ibv_wr_opcode op = w->wr.opcode;
	bool read = op == IBV_WR_RDMA_READ, atomic = op == IBV_WR_ATOMIC_CMP_AND_SWP || op == IBV_WR_ATOMIC_FETCH_AND_ADD;
	bool write = op == IBV_WR_RDMA_WRITE || op == IBV_WR_RDMA_WRITE_WITH_IMM;
	bool takes_receive = !read && !atomic && op != IBV_WR_RDMA_WRITE;
	unsigned sink = IBV_ACCESS_LOCAL_WRITE | (driver->link == IWARP ? IBV_ACCESS_REMOTE_WRITE : 0);
	struct qp *peer = qp->peer;

	if (op == IBV_WR_BIND_MW)
		return counts.binds++, run_bind(qp, w);
	if (op == IBV_WR_LOCAL_INV)
		return counts.local_invs++, invalidate(qp, w->wr.invalidate_rkey) ? 0 : IBV_WC_MW_BIND_ERR;
	if (!owns_buffers(qp, w, read || atomic ? sink : 0))
		return IBV_WC_LOC_PROT_ERR;
	if (qp->ibv.qp_type == IBV_QPT_UD)
		return run_datagram(qp, w);
	if (!peer || peer->ibv.state != IBV_QPS_RTS)
		return driver->link == IWARP ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR;
	if (atomic)
		return run_atomic(peer, w);
	if (takes_receive && !peer->recvs) {
		if (driver->link == IWARP)
			return refused(peer, IBV_WC_REM_OP_ERR);
		return qp->waits_for_receive ? MUST_WAIT : IBV_WC_RNR_RETRY_EXC_ERR;
	}
	if (read || write) {
		typeof(w->wr.wr.rdma) *r = &w->wr.wr.rdma;
		if (!allows(peer, r->rkey, r->remote_addr, w->length, read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE) ||
		    (driver->refuses_stag_0 && !r->rkey))
			return refused(peer, IBV_WC_REM_ACCESS_ERR);
		move(w, r->remote_addr, read);
	}
	return takes_receive ? deliver(qp, peer, w, 0) : 0;
}

static void run_queue(struct qp *qp)
{
	while (qp->sends && qp->ibv.state == IBV_QPS_RTS && !fault("stall")) {
		int status = run_request(qp, qp->sends);
		if (status == MUST_WAIT)
			return;
		end_send(qp, status);
		if (status)
			fail_qp(qp);
	}
}

static int check_send(struct qp *qp, struct ibv_send_wr *wr)
{
	enum ibv_wr_opcode op = wr->opcode;
	uint64_t length = 0;

	for (int i = 0; i < wr->num_sge; i++)
		length += wr->sg_list[i].length;
	if (qp->nsends == qp->cap.max_send_wr)
		return ENOMEM;
	if ((qp->ibv.state == IBV_QPS_ERR && driver->refuses_in_error) || qp->ibv.state < IBV_QPS_RTS ||
	    wr->num_sge > qp->cap.max_send_sge || (op == IBV_WR_RDMA_READ && wr->num_sge > driver->max_read_sge) ||
	    (wr->send_flags & IBV_SEND_INLINE && length > qp->cap.max_inline_data) ||
	    (op == IBV_WR_SEND_WITH_INV && driver->no_send_with_inv))
		return EINVAL;
	return 0;
}

static int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	LOCKED;
	INJECT(errno);
	struct qp *qp = (struct qp *)ibv;
	int err = 0;
	uint32_t last_length = 0;

	counts.doorbells++;
	for (; wr && !(err = check_send(qp, wr)); wr = wr->next) {
		bool is_inline = wr->send_flags & IBV_SEND_INLINE;
		int sges = is_inline && driver->inlines_one_sge && wr->num_sge > 1 ? 1 : wr->num_sge;
		struct work *w = append(&qp->sends, &qp->last_send, wr->wr_id, wr->sg_list, sges);

		qp->nsends++, counts.requests++;
		w->wr = *wr, w->wr.num_sge = sges;
		if (wr->opcode == IBV_WR_BIND_MW)
			w->window_key = wr->bind_mw.mw->rkey;
		if (wr->opcode == IBV_WR_RDMA_WRITE && !sges && driver->stale_length)
			w->length = last_length;
		if (is_inline) {
			move(w, (uintptr_t)w->copy, false);
			w->copy[0] ^= driver->spoils_inline;
			w->sges[0] = (struct ibv_sge){(uintptr_t)w->copy, w->length};
			w->wr.num_sge = 1;
		}
		last_length = w->length;
	}
	*bad = wr;
	(ibv->state == IBV_QPS_ERR ? fail_qp : run_queue)(qp);
	return err;
}

static int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	INJECT(errno);
	struct qp *qp = (struct qp *)ibv;

	counts.recv_posts++;
	for (; (*bad = wr); wr = wr->next) {
		if (ibv->state == IBV_QPS_ERR && driver->refuses_in_error)
			return EINVAL;
		if (qp->nrecvs == qp->cap.max_recv_wr)
			return ENOMEM;
		append(&qp->recvs, &qp->last_recv, wr->wr_id, wr->sg_list, wr->num_sge);
		qp->nrecvs++;
	}
	if (ibv->state == IBV_QPS_ERR)
		fail_qp(qp);
	else if (qp->peer)
		run_queue(qp->peer);
	return 0;
}

// Memory.

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
	take_time(costs.reg_ns + length * costs.reg_ps / 1000);
	LOCKED;
	INJECT(NULL);
	bool relaxed = access & IBV_ACCESS_RELAXED_ORDERING;
	bool writable = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);

	if (relaxed && fault("no-relaxed"))
		return errno = EOPNOTSUPP, NULL;
	if (writable && (uintptr_t)addr - costs.file_addr < costs.file_length)
		return errno = EFAULT, NULL;
	if (!pin(&counts.mr_bytes, pages_of((uintptr_t)addr, length)))
		return NULL;
	counts.regs++, counts.relaxed_regs += relaxed, counts.reg_bytes += length, counts.mrs++;
	struct key *k = new_key(pd, false);
	struct ibv_mr *mr = malloc(sizeof(*mr));

	k->addr = iova, k->length = length, k->access = access;
	*mr = (struct ibv_mr){pd->context, pd, addr, length, .lkey = k->key, .rkey = k->key};
	return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	take_time(0);
	LOCKED;
	free_key(mr->lkey);
	counts.deregs++, counts.mrs--, counts.mr_bytes -= pages_of((uintptr_t)mr->addr, mr->length);
	free(mr);
	return 0;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	LOCKED;
	INJECT(NULL);
	struct ibv_mw *mw = malloc(sizeof(*mw));

	counts.mws++;
	*mw = (struct ibv_mw){pd->context, pd, new_key(pd, true)->key, .type = type};
	return mw;
}

static int dealloc_mw(struct ibv_mw *mw)
{
	LOCKED;
	for (struct qp *qp = all_qps; qp; qp = qp->next)
		for (struct work *w = qp->sends; w; w = w->next)
			if (w->wr.opcode == IBV_WR_BIND_MW && w->wr.bind_mw.mw == mw)
				misuse("a window was freed while its bind could still run");
	free_key(mw->rkey);
	counts.mws--;
	free(mw);
	return 0;
}

// Set-up.

__attribute__((constructor)) static void start(void)
{
	const char *name = getenv("STANDIN_DRIVER");

	for (size_t i = 0; name && i < sizeof(drivers) / sizeof(*drivers); i++)
		if (!strcmp(name, drivers[i].name))
			driver = &drivers[i];
	if (!driver)
		misuse("STANDIN_DRIVER names no driver");
	snprintf(device.name, sizeof(device.name), "%s_0", name);
	device.transport_type = driver->link == IWARP ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
	standin_context = (struct ibv_context){
		.device = &device, .cmd_fd = -1, .async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 4,
		.ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send,
			.post_recv = post_recv, .alloc_mw = alloc_mw, .dealloc_mw = dealloc_mw},
	};
}

struct ibv_device **ibv_get_device_list(int *n)
{
	static struct ibv_device *list[] = {&device, NULL};

	*n = 1;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) {}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) { return errno = EAGAIN, -1; }

int read_depth(int usual) { return fault("depth-256") ? 256 : fault("depth-264") ? 264 : usual; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	INJECT(errno);
	*attr = (struct ibv_device_attr){
		.node_guid = 1, .vendor_id = driver->vendor, .device_cap_flags = driver->flags, .phys_port_cnt = 1,
		.max_qp_wr = driver->max_wr, .max_sge = driver->max_sge, .max_sge_rd = driver->max_read_sge, .max_cqe = 1 << 17,
		.max_qp_rd_atom = read_depth(driver->serve), .max_qp_init_rd_atom = read_depth(driver->issue),
		.atomic_cap = driver->link == IWARP ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA,
	};
	return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat)
{
	INJECT(errno);
	struct ibv_port_attr *attr = (struct ibv_port_attr *)compat;

	attr->state = IBV_PORT_ACTIVE, attr->active_mtu = IBV_MTU_1024, attr->gid_tbl_len = 1;
	attr->link_layer = driver->link == INFINIBAND ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
	return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
	*entry = (struct ibv_gid_entry){.gid.raw = {[10] = 0xff, 0xff, 192, 0, 2, 77}, .gid_type = IBV_GID_TYPE_ROCE_V2};
	return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	LOCKED;
	INJECT(NULL);
	struct ibv_pd *pd = calloc(1, sizeof(*pd));

	counts.pds++;
	pd->context = context;
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	LOCKED;
	counts.pds--;
	free(pd);
	return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	INJECT(NULL);
	struct channel *channel = calloc(1, sizeof(*channel));

	channel->ibv = (struct ibv_comp_channel){context, eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)};
	return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	close(channel->fd);
	free(channel);
	return 0;
}

static int64_t cq_bytes(int entries) { return pages_of(0, 64 * power_of_two(entries + 1)); }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user, struct ibv_comp_channel *channel, int vector)
{
	LOCKED;
	INJECT(NULL);
	if (fault("stingy") && entries > 2048)
		return errno = EINVAL, NULL;
	if (!pin(&counts.queue_bytes, cq_bytes(entries)))
		return NULL;
	struct cq *cq = calloc(1, sizeof(*cq) + entries * sizeof(struct cqe));

	counts.cqs++;
	cq->ibv.context = context, cq->ibv.channel = channel, cq->ibv.cqe = entries;
	return ((struct channel *)channel)->cq = &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	LOCKED;
	for (struct qp *qp = all_qps; qp; qp = qp->next)
		if (qp->ibv.send_cq == cq)
			misuse("a completion queue was destroyed under a queue pair");
	counts.cqs--, counts.queue_bytes -= cq_bytes(cq->cqe);
	free(cq);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user)
{
	eventfd_t one;

	*cq = ((struct channel *)channel)->cq;
	return eventfd_read(channel->fd, &one);
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned n) {}

static int stingy_create(struct ibv_qp_cap *cap)
{
	if (cap->max_recv_wr > 256)
		return E2BIG;
	if (cap->max_send_sge > 2)
		return ENOMEM;
	cap->max_send_wr--, cap->max_recv_wr--, cap->max_inline_data /= 8;
	return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	LOCKED;
	INJECT(NULL);
	static uint32_t last_number = 16;
	int err = (fault("stingy") ? stingy_create : driver->create)(&init->cap);

	if (err > 0)
		errno = err;
	if (err)
		return NULL;
	// The rings have the sizes of mlx5's, which are the largest.
	uint32_t gather = 16 * init->cap.max_send_sge, copy = 4 + init->cap.max_inline_data;
	uint32_t request = round_up(192 + (gather > copy ? gather : copy), 64);
	int64_t pinned = pages_of(0, power_of_two(init->cap.max_send_wr * request) + 16 * power_of_two(init->cap.max_recv_wr));

	if (!pin(&counts.queue_bytes, pinned))
		return NULL;
	struct qp *qp = calloc(1, sizeof(*qp));

	counts.qps++;
	qp->ibv = (struct ibv_qp){.context = pd->context, .pd = pd, .send_cq = init->send_cq, .recv_cq = init->recv_cq,
				  .qp_num = ++last_number, .state = IBV_QPS_INIT, .qp_type = init->qp_type};
	qp->cap = init->cap, qp->pinned = pinned, qp->next = all_qps;
	return &(all_qps = qp)->ibv;
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
	LOCKED;
	struct qp *qp = (struct qp *)ibv;

	if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_ERR) {
		fail_qp(qp);
		return 0;
	}
	INJECT(errno);
	if (mask & IBV_QP_STATE)
		ibv->state = attr->qp_state;
	if (mask & IBV_QP_QKEY)
		qp->qkey = attr->qkey;
	return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
	LOCKED;
	attr->qp_state = qp->state, attr->path_mtu = IBV_MTU_1024;
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
	LOCKED;
	struct qp *qp = (struct qp *)ibv, **link = &all_qps;
	struct cq *cq = (struct cq *)ibv->send_cq;

	// Its completions stay in the queue, as on rxe.
	for (unsigned i = cq->head; i != cq->tail; i++)
		if (cq->ring[i % cq->ibv.cqe].sender == qp)
			cq->ring[i % cq->ibv.cqe].sender = NULL;
	while (qp->sends)
		drop_first(&qp->sends);
	while (qp->recvs)
		drop_first(&qp->recvs);
	counts.qps--, counts.queue_bytes -= qp->pinned;
	if (qp->peer)
		qp->peer->peer = NULL;
	while (*link != qp)
		link = &(*link)->next;
	*link = qp->next;
	free(qp);
	return 0;
}

// An address handle's number is its destination's IPv4 address.
struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	INJECT(NULL);
	struct ibv_ah *ah = calloc(1, sizeof(*ah));

	memcpy(&ah->handle, attr->grh.dgid.raw + 12, 4);
	return ah;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	LOCKED;
	for (struct qp *qp = all_qps; qp; qp = qp->next)
		for (struct work *w = qp->sends; w; w = w->next)
			if (qp->ibv.qp_type == IBV_QPT_UD && w->wr.wr.ud.ah == ah)
				misuse("an address handle was freed while a request named it");
	free(ah);
	return 0;
}
