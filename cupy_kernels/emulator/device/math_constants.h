// Stands in for NVIDIA's header, with the constants in common use.
#pragma once

#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define CUDART_PI 3.141592653589793238
#define CUDART_PIO2 1.570796326794896619
#define CUDART_SQRT_TWO 1.414213562373095049
#define CUDART_SQRT_HALF 0.707106781186547524
#define CUDART_SQRT_2OPI 0.797884560802865356
#define CUDART_L2E 1.442695040888963407
#define CUDART_LN2 0.693147180559945309

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_MAX_NORMAL_F __FLT_MAX__
#define CUDART_ZERO_F 0.0f
#define CUDART_ONE_F 1.0f
#define CUDART_PI_F float(CUDART_PI)
#define CUDART_PIO2_F float(CUDART_PIO2)
#define CUDART_SQRT_TWO_F float(CUDART_SQRT_TWO)
#define CUDART_SQRT_HALF_F float(CUDART_SQRT_HALF)
#define CUDART_SQRT_2_OVER_PI_F float(CUDART_SQRT_2OPI)
#define CUDART_L2E_F float(CUDART_L2E)
#define CUDART_LN2_F float(CUDART_LN2)
