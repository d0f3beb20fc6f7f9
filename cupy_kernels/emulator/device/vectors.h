// CUDA's vector types, with its alignments: pairs and quads are aligned to their size, up to 16.
#pragma once

#define __CK_VECTORS_BUT_3(name, T)                                             \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  constexpr name##1 make_##name##1(T x) { return {x}; }                         \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                 \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }         \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define __CK_VECTORS(name, T)    \
  struct name##3 { T x, y, z; }; \
  __CK_VECTORS_BUT_3(name, T)

__CK_VECTORS(char, signed char)
__CK_VECTORS(uchar, unsigned char)
__CK_VECTORS(short, short)
__CK_VECTORS(ushort, unsigned short)
__CK_VECTORS(int, int)
__CK_VECTORS_BUT_3(uint, unsigned)
__CK_VECTORS(long, long)
__CK_VECTORS(ulong, unsigned long)
__CK_VECTORS(longlong, long long)
__CK_VECTORS(ulonglong, unsigned long long)
__CK_VECTORS(float, float)
__CK_VECTORS(double, double)
