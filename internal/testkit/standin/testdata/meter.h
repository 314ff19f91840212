// What a test sees and sets of the stand-in. The stand-in's lock guards both.

#include <stdbool.h>
#include <stdint.h>

struct standin_counts {
	// These only go up.
	int64_t doorbells, requests, binds, local_invs, recv_posts, polls, empty_polls, completions, interrupts;
	int64_t regs, relaxed_regs, reg_bytes, deregs;

	// These say what exists now, but for the last.
	int64_t pds, cqs, qps, mrs, mws, mr_bytes, queue_bytes, peak_bytes;
};

struct standin_costs {
	int64_t reg_ns, reg_ps, wait_ns, memlock;
	uint64_t file_addr, file_length;
	bool headers_only;
};

struct standin_meter {
	void (*count)(struct standin_counts *);
	void (*charge)(const struct standin_costs *);
	void (*set_fault)(const char *);
};
