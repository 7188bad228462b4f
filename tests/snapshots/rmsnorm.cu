// 4,096 rows in parallel, each reduced over 1,024; 4,096 blocks of 1 x 128 threads; vectors of 8 along a row; 1 chunk of 1 step; held in registers

static __device__ __forceinline__ void load_global_int32x4(int (&r)[4], const void* a) {
  asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "l"(a));
}
static __device__ __forceinline__ float shuffle(float a, int b) {
  float r; asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(r) : "f"(a), "r"(b)); return r;
}
static __device__ __forceinline__ void store_shared_float32_if(unsigned a, float b, int c) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.b32 [%0], %1; }" :  : "r"(a), "f"(b), "r"(c));
}
static __device__ __forceinline__ void barrier() {
  asm volatile("bar.sync 0;" :  : );
}
static __device__ __forceinline__ void load_shared_float32x4(float (&r)[4], unsigned a) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=f"(r[0]), "=f"(r[1]), "=f"(r[2]), "=f"(r[3]) : "r"(a));
}
static __device__ __forceinline__ float hardware_rsqrt(float a) {
  float r; asm("rsqrt.approx.f32 %0, %1;" : "=f"(r) : "f"(a)); return r;
}
static __device__ __forceinline__ void store_global_int32x4(const void* a, int b, int c, int d, int e) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" :  : "l"(a), "r"(b), "r"(c), "r"(d), "r"(e));
}
static __device__ __forceinline__ int to_bfloat16_pair(float a, float b) {
  int r; asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(r) : "f"(a), "f"(b)); return r;
}

extern "C" __global__ void __launch_bounds__(128, 12) fused_sum(
    const unsigned short /* bfloat16 */* __restrict__ in0_1,
    const unsigned short /* bfloat16 */* __restrict__ in1_1,
    unsigned short /* bfloat16 */* __restrict__ out0_1) {
  extern __shared__ __align__(16) char shared_memory[];
  const unsigned partials_1 = (unsigned)__cvta_generic_to_shared(shared_memory) + 0;  // float32[4]
  int thread_1 = threadIdx.x;
  int block_1 = blockIdx.x;
  int multiply_1 = (unsigned)thread_1 * 8;
  int multiply_2 = (unsigned)block_1 * 1024;
  int add_1 = (unsigned)multiply_2 + multiply_1;
  int in0_1_1[4]; load_global_int32x4(in0_1_1, in0_1 + add_1);
  // pass 1
  float bits_1b[4];
  float bits_2b[4];
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    int shift_left_1b = (unsigned)in0_1_1[i] << 16;
    bits_1b[i] = __int_as_float(shift_left_1b);
    int bitwise_and_1b = in0_1_1[i] & (-65536);
    bits_2b[i] = __int_as_float(bitwise_and_1b);
  }
  float as_float32_1[8] = {bits_1b[0], bits_2b[0], bits_1b[1], bits_2b[1], bits_1b[2], bits_2b[2], bits_1b[3], bits_2b[3]};
  float multiply_3[8];
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    multiply_3[i] = as_float32_1[i] * as_float32_1[i];
  }
  float lanes_1[4] = {multiply_3[0], multiply_3[1], multiply_3[2], multiply_3[3]};
  float lanes_2[4] = {multiply_3[4], multiply_3[5], multiply_3[6], multiply_3[7]};
  float add_2[4];
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    add_2[i] = lanes_1[i] + lanes_2[i];
  }
  float lanes_3[2] = {add_2[0], add_2[1]};
  float lanes_4[2] = {add_2[2], add_2[3]};
  float add_3[2];
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    add_3[i] = lanes_3[i] + lanes_4[i];
  }
  float lane_1 = add_3[0];
  float lane_2 = add_3[1];
  float add_4 = lane_1 + lane_2;
  float other_1 = shuffle(add_4, 1);
  float add_5 = add_4 + other_1;
  float other_2 = shuffle(add_5, 2);
  float add_6 = add_5 + other_2;
  float other_3 = shuffle(add_6, 4);
  float add_7 = add_6 + other_3;
  float other_4 = shuffle(add_7, 8);
  float add_8 = add_7 + other_4;
  float other_5 = shuffle(add_8, 16);
  float add_9 = add_8 + other_5;
  int unsigned_quotient_1 = (unsigned)thread_1 / (unsigned)32;
  int unsigned_remainder_1 = (unsigned)thread_1 % (unsigned)32;
  bool less_equal_1 = unsigned_remainder_1 <= 0;
  store_shared_float32_if(partials_1 + 4 * unsigned_quotient_1, add_9, less_equal_1);
  barrier();
  float partials_1_1[4]; load_shared_float32x4(partials_1_1, partials_1);
  float lane_3 = partials_1_1[0];
  float lane_4 = partials_1_1[1];
  float lane_5 = partials_1_1[2];
  float lane_6 = partials_1_1[3];
  float add_10 = lane_3 + lane_4;
  float add_11 = lane_5 + lane_6;
  float add_12 = add_10 + add_11;
  // pass 2
  int in1_1_1[4]; load_global_int32x4(in1_1_1, in1_1 + multiply_1);
  float fma_1 = fmaf(add_12, 0.0009765625f, 1e-06f);
  float hardware_rsqrt_1 = hardware_rsqrt(fma_1);
  float multiply_4[8];
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    multiply_4[i] = as_float32_1[i] * hardware_rsqrt_1;
  }
  float bits_3b[4];
  float bits_4b[4];
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    int shift_left_2b = (unsigned)in1_1_1[i] << 16;
    bits_3b[i] = __int_as_float(shift_left_2b);
    int bitwise_and_2b = in1_1_1[i] & (-65536);
    bits_4b[i] = __int_as_float(bitwise_and_2b);
  }
  float as_float32_2[8] = {bits_3b[0], bits_4b[0], bits_3b[1], bits_4b[1], bits_3b[2], bits_4b[2], bits_3b[3], bits_4b[3]};
  float multiply_5[8];
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    multiply_5[i] = multiply_4[i] * as_float32_2[i];
  }
  float lanes_3b[4] = {multiply_5[0], multiply_5[2], multiply_5[4], multiply_5[6]};
  float lanes_4b[4] = {multiply_5[1], multiply_5[3], multiply_5[5], multiply_5[7]};
  int as_bfloat16_1[4];
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    as_bfloat16_1[i] = to_bfloat16_pair(lanes_3b[i], lanes_4b[i]);
  }
  store_global_int32x4(out0_1 + add_1, as_bfloat16_1[0], as_bfloat16_1[1], as_bfloat16_1[2], as_bfloat16_1[3]);
}
