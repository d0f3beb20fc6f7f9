// C++ values to Python objects, and back.
#pragma once

namespace __ck {

// An object is not of the type that C++ takes.
struct Mismatch {
  const char* expected;
  Object given;
};

Object from_integer(long long);
Object from_unsigned(unsigned long long);
Object from_real(double);
Object from_bool(bool);
Object sequence(size_t size, bool is_tuple);
void set_item(const Object& sequence, size_t index, Object);

inline Object to_python(const Object& object) { return object; }
inline Object to_python(std::nullopt_t) { return {}; }
inline Object to_python(at::Generator) { return {}; }
inline Object to_python(at::Layout) { return {}; }
Object to_python(const at::Tensor&);
Object to_python(const at::Scalar&);
Object to_python(at::ScalarType);
Object to_python(at::MemoryFormat);
Object to_python(const at::Device&);
Object to_python(at::IntArrayRef);
Object to_python(at::OptionalIntArrayRef);
Object to_python(std::string_view);
inline Object to_python(const char* text) { return to_python(std::string_view(text)); }
inline Object to_python(const std::string& text) { return to_python(std::string_view(text)); }

template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0> Object to_python(T value) {
  if constexpr (std::is_same_v<T, bool>) return from_bool(value);
  else if constexpr (std::is_floating_point_v<T>) return from_real(value);
  else if constexpr (std::is_signed_v<T>) return from_integer(value);
  else return from_unsigned(value);
}
template <class T> Object to_python(const std::optional<T>&);
template <class T> Object to_python(const std::vector<T>&);
template <class T> Object to_python(at::ArrayRef<T>);
template <class T, size_t N> Object to_python(const std::array<T, N>&);
template <class... T> Object to_python(const std::tuple<T...>&);
template <class A, class B> Object to_python(const std::pair<A, B>&);

template <class Items> Object list_of(const Items& items) {
  Object list = sequence(items.size(), false);
  size_t index = 0;
  for (const typename Items::value_type& item : items) set_item(list, index++, to_python(item));
  return list;
}
template <class... T> Object tuple_of(const T&... items) {
  Object tuple = sequence(sizeof...(T), true);
  size_t index = 0;
  (set_item(tuple, index++, to_python(items)), ...);
  return tuple;
}
template <class T> Object to_python(const std::optional<T>& v) {
  return v ? to_python(*v) : Object();
}
template <class T> Object to_python(const std::vector<T>& v) { return list_of(v); }
template <class T> Object to_python(at::ArrayRef<T> v) { return list_of(v); }
template <class T, size_t N> Object to_python(const std::array<T, N>& v) { return list_of(v); }
template <class... T> Object to_python(const std::tuple<T...>& v) {
  return std::apply(tuple_of<T...>, v);
}
template <class A, class B> Object to_python(const std::pair<A, B>& v) {
  return tuple_of(v.first, v.second);
}

template <class T> struct As {};
long long to_integer(const Object&, long long lowest, long long highest);
unsigned long long to_unsigned(const Object&, unsigned long long highest);
double to_real(const Object&);
size_t length(const Object& sequence, long expected = -1);
Object item(const Object& sequence, size_t index);

inline Object from_python(const Object& object, As<Object>) { return object; }
inline void from_python(const Object&, As<void>) {}
bool from_python(const Object&, As<bool>);
at::Tensor from_python(const Object&, As<at::Tensor>);
at::Scalar from_python(const Object&, As<at::Scalar>);
at::ScalarType from_python(const Object&, As<at::ScalarType>);
at::Device from_python(const Object&, As<at::Device>);
at::IntArrayRef from_python(const Object&, As<at::IntArrayRef>);
std::string from_python(const Object&, As<std::string>);

template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
T from_python(const Object& object, As<T>) {
  using Limits = std::numeric_limits<T>;
  if constexpr (std::is_floating_point_v<T>) return to_real(object);
  else if constexpr (std::is_signed_v<T>) return to_integer(object, Limits::min(), Limits::max());
  else return to_unsigned(object, Limits::max());
}
template <class T> std::optional<T> from_python(const Object& object, As<std::optional<T>>) {
  if (object.is_none()) return {};
  return from_python(object, As<T>());
}
template <class T> std::vector<T> from_python(const Object& object, As<std::vector<T>>) {
  std::vector<T> items;
  for (size_t i = 0, size = length(object); i < size; ++i) {
    items.push_back(from_python(item(object, i), As<T>()));
  }
  return items;
}
template <class Tuple, size_t... I> Tuple unpack(const Object& object, std::index_sequence<I...>) {
  length(object, sizeof...(I));
  return {from_python(item(object, I), As<std::tuple_element_t<I, Tuple>>())...};
}
template <class... T> std::tuple<T...> from_python(const Object& object, As<std::tuple<T...>>) {
  return unpack<std::tuple<T...>>(object, std::index_sequence_for<T...>());
}
template <class A, class B> std::pair<A, B> from_python(const Object& object, As<std::pair<A, B>>) {
  return unpack<std::pair<A, B>>(object, std::make_index_sequence<2>());
}
template <class T, size_t N>
std::array<T, N> from_python(const Object& object, As<std::array<T, N>>) {
  return unpack<std::array<T, N>>(object, std::make_index_sequence<N>());
}

// While one lives, None is taken for an undefined tensor: ATen returns those, and callers do not.
struct FromTorch {
  FromTorch();
  ~FromTorch();
};

template <class Result, class... Arguments>
Result call(Operator& op, const Arguments&... arguments) {
  const Object objects[] = {to_python(arguments)..., Object()};
  const Object result = invoke(op, objects, sizeof...(Arguments));
  const FromTorch scope;
  return from_python(result, As<Result>());
}

at::Tensor finish(at::Tensor, const at::TensorOptions&);
template <class Result, class... Arguments>
Result make(const at::TensorOptions& options, Operator& op, const Arguments&... arguments) {
  return finish(call<Result>(op, arguments...), options);
}

}  // namespace __ck
