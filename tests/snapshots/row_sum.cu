// 16,777,216 rows in parallel, each reduced over 12; 65,536 blocks of 256 x 1 threads; vectors of 1 across the rows; 1 chunk of 12 steps; rows staged as one span; held in registers

static __device__ __forceinline__ void copy_16(unsigned a, const void* b) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :  : "r"(a), "l"(b));
}
static __device__ __forceinline__ void copy_16_if(unsigned a, const void* b, int c) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" :  : "r"(a), "l"(b), "r"(c));
}
static __device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" :  : );
}
static __device__ __forceinline__ void wait_copies_leaving_0() {
  asm volatile("cp.async.wait_group 0;" :  : );
}
static __device__ __forceinline__ void barrier() {
  asm volatile("bar.sync 0;" :  : );
}
static __device__ __forceinline__ void load_shared_int32x2(int (&r)[2], unsigned a) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(r[0]), "=r"(r[1]) : "r"(a));
}
static __device__ __forceinline__ void store_global_float32(const void* a, float b) {
  asm volatile("st.global.b32 [%0], %1;" :  : "l"(a), "f"(b));
}

extern "C" __global__ void __launch_bounds__(256, 8) fused_sum(
    const unsigned short /* bfloat16 */* __restrict__ in0_1,
    float* __restrict__ out0_1) {
  extern __shared__ __align__(16) char shared_memory[];
  const unsigned span_1 = (unsigned)__cvta_generic_to_shared(shared_memory) + 0;  // bfloat16[3072]
  int thread_1 = threadIdx.x;
  int block_1 = blockIdx.x;
  int multiply_1 = (unsigned)thread_1 * 8;
  int multiply_2 = (unsigned)block_1 * 3072;
  int add_1 = (unsigned)multiply_2 + multiply_1;
  copy_16(span_1 + 2 * multiply_1, in0_1 + add_1);
  bool less_equal_1 = multiply_1 <= 1016;
  copy_16_if(span_1 + 2 * multiply_1 + 4096, in0_1 + add_1 + 2048, less_equal_1);
  commit_copies();
  wait_copies_leaving_0();
  barrier();
  int multiply_3 = (unsigned)thread_1 * 12;
  int span_1_1[2]; load_shared_int32x2(span_1_1, span_1 + 2 * multiply_3);
  int span_1_2[2]; load_shared_int32x2(span_1_2, span_1 + 2 * multiply_3 + 8);
  int span_1_3[2]; load_shared_int32x2(span_1_3, span_1 + 2 * multiply_3 + 16);
  int lane_1 = span_1_1[0];
  int shift_right_1b[2];
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    shift_right_1b[i] = span_1_1[i] >> 16;
  }
  int lanes_1b[4] = {span_1_1[0], shift_right_1b[0], span_1_1[1], shift_right_1b[1]};
  int lane_2 = lanes_1b[1];
  int lane_3 = span_1_1[1];
  int shift_right_2b[2];
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    shift_right_2b[i] = span_1_1[i] >> 16;
  }
  int lanes_2b[4] = {span_1_1[0], shift_right_2b[0], span_1_1[1], shift_right_2b[1]};
  int lane_4 = lanes_2b[3];
  int lane_5 = span_1_2[0];
  int shift_right_3b[2];
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    shift_right_3b[i] = span_1_2[i] >> 16;
  }
  int lanes_3b[4] = {span_1_2[0], shift_right_3b[0], span_1_2[1], shift_right_3b[1]};
  int lane_6 = lanes_3b[1];
  int lane_7 = span_1_2[1];
  int shift_right_4b[2];
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    shift_right_4b[i] = span_1_2[i] >> 16;
  }
  int lanes_4b[4] = {span_1_2[0], shift_right_4b[0], span_1_2[1], shift_right_4b[1]};
  int lane_8 = lanes_4b[3];
  int lane_9 = span_1_3[0];
  int shift_right_5b[2];
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    shift_right_5b[i] = span_1_3[i] >> 16;
  }
  int lanes_5b[4] = {span_1_3[0], shift_right_5b[0], span_1_3[1], shift_right_5b[1]};
  int lane_10 = lanes_5b[1];
  int lane_11 = span_1_3[1];
  int shift_right_6b[2];
  #pragma unroll
  for (int i = 0; i < 2; ++i) {
    shift_right_6b[i] = span_1_3[i] >> 16;
  }
  int lanes_6b[4] = {span_1_3[0], shift_right_6b[0], span_1_3[1], shift_right_6b[1]};
  int lane_12 = lanes_6b[3];
  // pass 1
  int shift_left_1b = (unsigned)lane_1 << 16;
  float as_float32_1 = __int_as_float(shift_left_1b);
  int shift_left_2b = (unsigned)lane_2 << 16;
  float as_float32_2 = __int_as_float(shift_left_2b);
  int shift_left_3b = (unsigned)lane_3 << 16;
  float as_float32_3 = __int_as_float(shift_left_3b);
  int shift_left_4b = (unsigned)lane_4 << 16;
  float as_float32_4 = __int_as_float(shift_left_4b);
  int shift_left_5b = (unsigned)lane_5 << 16;
  float as_float32_5 = __int_as_float(shift_left_5b);
  int shift_left_6b = (unsigned)lane_6 << 16;
  float as_float32_6 = __int_as_float(shift_left_6b);
  int shift_left_7b = (unsigned)lane_7 << 16;
  float as_float32_7 = __int_as_float(shift_left_7b);
  int shift_left_8b = (unsigned)lane_8 << 16;
  float as_float32_8 = __int_as_float(shift_left_8b);
  int shift_left_9b = (unsigned)lane_9 << 16;
  float as_float32_9 = __int_as_float(shift_left_9b);
  int shift_left_10b = (unsigned)lane_10 << 16;
  float as_float32_10 = __int_as_float(shift_left_10b);
  int shift_left_11b = (unsigned)lane_11 << 16;
  float as_float32_11 = __int_as_float(shift_left_11b);
  int shift_left_12b = (unsigned)lane_12 << 16;
  float as_float32_12 = __int_as_float(shift_left_12b);
  float add_2 = as_float32_1 + as_float32_2;
  float add_3 = as_float32_3 + as_float32_4;
  float add_4 = as_float32_5 + as_float32_6;
  float add_5 = as_float32_7 + as_float32_8;
  float add_6 = as_float32_9 + as_float32_10;
  float add_7 = as_float32_11 + as_float32_12;
  float add_8 = add_2 + add_3;
  float add_9 = add_4 + add_5;
  float add_10 = add_6 + add_7;
  float add_11 = add_8 + add_9;
  float add_12 = add_11 + add_10;
  int multiply_4 = (unsigned)block_1 * 256;
  int add_13 = (unsigned)multiply_4 + thread_1;
  store_global_float32(out0_1 + add_13, add_12);
}
