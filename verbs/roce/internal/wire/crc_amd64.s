#include "textflag.h"

// func hasVPCLMULQDQ() bool
TEXT ·hasVPCLMULQDQ(SB), NOSPLIT, $0-1
	MOVL  $7, AX
	XORL  CX, CX
	CPUID
	BTL   $10, CX
	SETCS ret+0(FP)
	RET

// FOLD moves the lanes of sum forward by the factors in Y4, and adds next.
#define FOLD(sum, next) \
	VPCLMULQDQ $0x00, Y4, sum, Y5  \
	VPCLMULQDQ $0x11, Y4, sum, sum \
	VPXOR      next, Y5, Y5        \
	VPXOR      Y5, sum, sum

// func foldBy(to *[64]byte, register uint32, p []byte, factors *[4]uint64)
TEXT ·foldBy(SB), NOSPLIT, $0-48
	MOVQ           to+0(FP), DI
	MOVL           register+8(FP), AX
	MOVQ           p_base+16(FP), SI
	MOVQ           p_len+24(FP), CX
	MOVQ           factors+40(FP), DX
	VMOVD          AX, X0
	VPXOR          (SI), Y0, Y0
	VMOVDQU        32(SI), Y1
	VMOVDQU        64(SI), Y2
	VMOVDQU        96(SI), Y3
	VBROADCASTI128 (DX), Y4

block:
	ADDQ $128, SI
	SUBQ $128, CX
	JLE  halve
	FOLD(Y0, 0(SI))
	FOLD(Y1, 32(SI))
	FOLD(Y2, 64(SI))
	FOLD(Y3, 96(SI))
	JMP  block

halve:
	VBROADCASTI128 16(DX), Y4
	FOLD(Y0, Y2)
	FOLD(Y1, Y3)
	VMOVDQU        Y0, (DI)
	VMOVDQU        Y1, 32(DI)
	VZEROUPPER
	RET
