// What the two halves of the stand-in share. One lock guards everything, and a
// request runs inside the call that makes it possible.
//
// Besides the name of a verb, a fault may be:
//
//   stall          send queues run nothing; they resume at the next post
//   quiet-hang-up  a hang-up stops the peer's queue pair, with no event or flush
//   no-relaxed     registration refuses relaxed ordering
//   stingy         creation refuses long queues and many buffers, each with its
//                  own errno, and reports less than was asked
//   option-tos     that option is refused; so too option-afonly and option-ack-timeout
//   depth-256      the device reports Read depths of 256, or with depth-264, 264

#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "meter.h"

struct driver {
	const char *name;
	enum { INFINIBAND, ROCE, IWARP } link;
	uint32_t vendor, flags;
	int max_wr, max_sge, max_read_sge, serve, issue;

	// create checks a queue pair's sizes and may change them. It returns 0, an
	// errno value, or -1 to fail and leave errno alone.
	int (*create)(struct ibv_qp_cap *cap);

	bool no_send_with_inv;
	bool refuses_stag_0;    // in an empty Read or Write
	bool refuses_in_error;  // posts fail with EINVAL, and are not flushed
	bool uncrossed_depths;  // in the event that tells a dialler of its acceptance
	bool keys_recur;        // a registration may get the key of the last
	bool spoils_inline;     // inline data arrives changed
	bool inlines_one_sge;   // an inline request sends only its first buffer
	bool stale_length;      // an empty Write has the length of the one before it in its chain
};

struct work;

struct qp {
	struct ibv_qp ibv;
	struct ibv_qp_cap cap;
	struct qp *peer, *next;
	struct work *sends, *recvs, *last_send, *last_recv;
	int nsends, nrecvs;     // a send request counts until it or a later one has been polled
	int silent;             // send requests that have ended since the last completion
	int64_t pinned;
	bool waits_for_receive; // the peer has asked for endless RNR retries
	uint32_t qkey;
};

extern atomic_bool standin_lock;
extern char standin_fault[64];
extern const struct driver *driver;
extern struct ibv_context standin_context;

// The lock spins, since a card's doorbell never puts a thread to sleep.
static inline int lock(void)
{
	for (int tries = 1; standin_lock || atomic_exchange(&standin_lock, true); tries++)
		if (tries % 1024 == 0)
			sched_yield();
	return 0;
}

static inline void unlock(int *unused) { atomic_store_explicit(&standin_lock, false, memory_order_release); }

// LOCKED holds the lock until the block ends.
#define LOCKED __attribute__((cleanup(unlock))) int locked = lock()

// INJECT makes the function fail with this result, if it is the fault.
#define INJECT(result) \
	if (fault(__func__)) \
	return errno = ENOTRECOVERABLE, (result)

static inline bool fault(const char *name) { return standin_fault[0] && !strcmp(standin_fault, name); }

// misuse ends the process for something that would harm a real card's user.
static inline void misuse(const char *what)
{
	fprintf(stderr, "stand-in: %s\n", what);
	abort();
}

int read_depth(int usual);
void fail_qp(struct qp *qp);
