/*
 * Preloaded into udpong, which cannot otherwise open a socket on RoCE, even to
 * talk to itself. librdmacm asks for an address handle to its own port by LID
 * alone, and RoCE refuses a handle that has no global route. This supplies
 * one, to the port's IPv4 address. Handles to peers pass through unchanged.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <netinet/in.h>

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *asked)
{
	__typeof__(ibv_create_ah) *next = dlvsym(RTLD_NEXT, "ibv_create_ah", "IBVERBS_1.1");
	struct ibv_ah_attr attr = *asked;

	for (int i = 0; !attr.is_global && i < 16; i++) {
		union ibv_gid gid;

		if (ibv_query_gid(pd->context, attr.port_num, i, &gid) == 0 &&
		    IN6_IS_ADDR_V4MAPPED((struct in6_addr *)gid.raw)) {
			attr.is_global = 1;
			attr.grh = (struct ibv_global_route){.dgid = gid, .sgid_index = i, .hop_limit = 64};
		}
	}
	return next(pd, &attr);
}
