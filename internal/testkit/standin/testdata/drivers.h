// The drivers. The checks and errno values are those of rdma-core 65 and, where a
// comment says so, of Linux. Depths that a card's firmware reports are typical ones.
// Each driver also has the faults of its older releases, all at once.

static uint32_t round_up(uint32_t n, uint32_t unit) { return (n + unit - 1) / unit * unit; }

// A request is up to 512 bytes, of which 192 are kept for a window's bind, and
// the queue is up to 32,768 blocks of 64. The inline size is rounded up.
static int mlx5_create(struct ibv_qp_cap *cap)
{
	uint32_t gather = 16 * cap->max_send_sge, copy = cap->max_inline_data ? round_up(4 + cap->max_inline_data, 16) : 0;
	uint32_t size = round_up(192 + (gather > copy ? gather : copy), 64);

	if (size > 512 || cap->max_send_wr * size > 32768 * 64)
		return EINVAL;
	cap->max_inline_data = size - 192 - 4;
	return 0;
}

static int intel_create(struct ibv_qp_cap *cap, uint32_t max_inline)
{
	if (cap->max_inline_data > max_inline || cap->max_send_sge > driver->max_sge || cap->max_send_wr > driver->max_wr)
		return EINVAL;
	cap->max_send_wr = round_up(cap->max_send_wr, 64);
	return 0;
}

static int irdma_create(struct ibv_qp_cap *cap) { return intel_create(cap, 101); }
static int i40iw_create(struct ibv_qp_cap *cap) { return intel_create(cap, 48); }

// Inline data must fit where the buffers' descriptors would go.
static int bnxt_re_create(struct ibv_qp_cap *cap)
{
	return cap->max_send_sge > 6 || round_up(cap->max_inline_data, 32) > 6 * 16 ? -1 : 0;
}

// These checks are Linux's.
static int cxgb4_create(struct ibv_qp_cap *cap)
{
	if (cap->max_inline_data > 280)
		return EINVAL;
	return cap->max_send_wr > driver->max_wr || cap->max_recv_wr > driver->max_wr ? E2BIG : 0;
}

// Linux's rdmavt takes any inline size, and reports none.
static int rdmavt_create(struct ibv_qp_cap *cap)
{
	cap->max_inline_data = 0;
	return cap->max_send_sge > driver->max_sge || cap->max_send_wr > driver->max_wr ? EINVAL : 0;
}

#define FRWR IBV_DEVICE_MEM_MGT_EXTENSIONS
#define WINDOWS (IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B)

static const struct driver drivers[] = {
	{"mlx5", ROCE, 0x02c9, FRWR | WINDOWS, 32768, 30, 30, 16, 16, mlx5_create, .keys_recur = true},
	{"mlx5_ib", INFINIBAND, 0x02c9, FRWR | WINDOWS, 32768, 30, 30, 16, 16, mlx5_create, .keys_recur = true},
	{"irdma", IWARP, 0x8086, FRWR, 4063, 13, 13, 127, 255, irdma_create, .uncrossed_depths = true, .inlines_one_sge = true},
	{"irdma_roce", ROCE, 0x8086, FRWR | WINDOWS, 4063, 13, 13, 127, 255, irdma_create, .inlines_one_sge = true},
	{"i40iw", IWARP, 0x8086, FRWR, 1023, 3, 1, 63, 127, i40iw_create, .uncrossed_depths = true, .inlines_one_sge = true},
	{"bnxt_re", ROCE, 0x14e4, FRWR | WINDOWS, 65407, 6, 6, 126, 126, bnxt_re_create, .no_send_with_inv = true,
	 .spoils_inline = true, .stale_length = true},
	{"cxgb4", IWARP, 0x1425, FRWR, 8191, 17, 1, 32, 32, cxgb4_create, .refuses_stag_0 = true, .refuses_in_error = true},
	{"rdmavt", INFINIBAND, 0x1175, FRWR, 16383, 96, 96, 16, 255, rdmavt_create},
};
