// Put in front of a program, this makes the compiler describe a kernel's parameters: each becomes
// one number in the mangled name of ck_probe::report<...>. signature.py holds the other half.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
namespace ck {
template <class, int> struct View;
template <class, int> struct Pack;
}  // namespace ck

namespace ck_probe {

using Code = unsigned long long;
enum Kind { SCALAR, POINTER, VIEW, STRUCT };
enum Family { OPAQUE, FLOAT, BFLOAT, BOOL, INT, UINT };

// The number type that a type is made of; `single` tells a float from a float4.
template <Family Of, int Bytes, bool Single = true> struct Made {
  static constexpr Code code = Of | Bytes << 4;
  static constexpr bool single = Single;
};
template <class Type, bool = __is_enum(Type)> struct Element : Made<OPAQUE, 0, false> {};
template <class Type> struct Element<Type, true> : Element<__underlying_type(Type)> {};
template <class Type> struct Several : Element<Type> { static constexpr bool single = false; };
template <class Type, int Count> struct Element<ck::Pack<Type, Count>, false> : Several<Type> {};

#define CK_NUMBER(type, family) \
  template <> struct Element<type> : Made<family, sizeof(type)> {};
#define CK_VECTORS(type, family, stem)                     \
  CK_NUMBER(type, family)                                  \
  template <> struct Element<stem##2> : Several<type> {};  \
  template <> struct Element<stem##3> : Several<type> {};  \
  template <> struct Element<stem##4> : Several<type> {};
CK_NUMBER(bool, BOOL)
CK_NUMBER(char, INT)
CK_VECTORS(float, FLOAT, float)
CK_VECTORS(double, FLOAT, double)
CK_VECTORS(signed char, INT, char)
CK_VECTORS(short, INT, short)
CK_VECTORS(int, INT, int)
CK_VECTORS(long, INT, long)
CK_VECTORS(long long, INT, longlong)
CK_VECTORS(unsigned char, UINT, uchar)
CK_VECTORS(unsigned short, UINT, ushort)
CK_VECTORS(unsigned int, UINT, uint)
CK_VECTORS(unsigned long, UINT, ulong)
CK_VECTORS(unsigned long long, UINT, ulonglong)
#undef CK_NUMBER
#undef CK_VECTORS
template <> struct Element<__half> : Made<FLOAT, 2> {};
template <> struct Element<__half2> : Several<__half> {};
template <> struct Element<__nv_bfloat16> : Made<BFLOAT, 2> {};
template <> struct Element<__nv_bfloat162> : Several<__nv_bfloat16> {};

// 1 for void and for incomplete types.
template <class Type, class = void> struct Alignment { static constexpr Code value = 1; };
template <class Type> struct Alignment<Type, decltype(void(sizeof(Type)))> {
  static constexpr Code value = alignof(Type);
};

// Bits 0-7: the element. Bit 8: const. Bits 16-31: the alignment that an address needs.
template <class Type> struct Target {
  static constexpr Code code = Element<Type>::code | Alignment<Type>::value << 16;
};
template <class Type> struct Target<const Type> { static constexpr Code code = Target<Type>::code | 1 << 8; };
template <class Type> struct Target<volatile Type> : Target<Type> {};
template <class Type> struct Target<const volatile Type> : Target<const Type> {};

// Bits 12-15: the kind.
template <class Type> struct Parameter {
  static constexpr Code code = Element<Type>::code | (Element<Type>::single ? SCALAR : STRUCT) << 12;
};
template <class Type> struct Parameter<Type*> {
  static constexpr Code code = Target<Type>::code | POINTER << 12;
};
template <class Type> struct Parameter<Type* __restrict__> : Parameter<Type*> {};
template <class Type, int Rank> struct Parameter<ck::View<Type, Rank>> {
  static constexpr Code code = Target<Type>::code | VIEW << 12;
};

// Bits 32 and up: the size.
template <Code...> struct Codes {};
template <class> struct Of;
template <class... Types> struct Of<void(Types...)> {
  using codes = Codes<(Parameter<Types>::code | Code(sizeof(Types)) << 32)...>;
};
template <class... Types> struct Of<void (*)(Types...)> : Of<void(Types...)> {};  // By a cast.

template <class> __global__ void report() {}

}  // namespace ck_probe
