// Stands in for pybind11: functions, lambdas, overloads, and named arguments with defaults.
#pragma once

namespace __ck {

struct Function {
  virtual Object call(_object* const* arguments) = 0;
  size_t arity;
};

// Converts one argument of a call, and holds it for a parameter that may be a reference.
Object argument(_object* const* arguments, size_t index);
[[noreturn]] void refuse(size_t index, const Mismatch&);
template <class T> T converted(_object* const* arguments, size_t index) try {
  return from_python(argument(arguments, index), As<T>());
} catch (const Mismatch& mismatch) {
  refuse(index, mismatch);
}
template <class T> struct Held {
  Held(_object* const* arguments, size_t index) : value(converted<T>(arguments, index)) {}
  T& get() { return value; }
  T value;
};
template <> struct Held<at::Tensor> {
  Held(_object* const* arguments, size_t index);
  at::Tensor& get() { return value; }
  at::Tensor value;
};

template <class Body, class Result, class... Parameters> struct Bound : Function {
  explicit Bound(Body body) : body(body) { arity = sizeof...(Parameters); }
  Object call(_object* const* arguments) override {
    return run(arguments, std::index_sequence_for<Parameters...>());
  }
  template <size_t... I> Object run(_object* const* arguments, std::index_sequence<I...>) {
#define __CK_RESULT \
  body(static_cast<Parameters&&>(Held<std::decay_t<Parameters>>(arguments, I).get())...)
    if constexpr (std::is_void_v<Result>) return __CK_RESULT, Object();
    else return to_python(__CK_RESULT);
  }
  Body body;
};

template <class Result, class... Parameters> Function* bound(Result (*body)(Parameters...)) {
  return new Bound<decltype(body), Result, Parameters...>(body);
}
template <class Body, class Result, class... Parameters>
Function* bound(Body body, Result (Body::*)(Parameters...) const) {
  return new Bound<Body, Result, Parameters...>(body);
}
template <class Body, class = decltype(&Body::operator())> Function* bound(Body body) {
  return bound(body, &Body::operator());
}

}  // namespace __ck

namespace pybind11 {

using object = __ck::Object;
inline object none() { return {}; }

// A name, or a name and its default.
struct arg {
  explicit arg(const char* name) : described(__ck::tuple_of(name)), name(name) {}
  template <class T> arg& operator=(const T& value) {
    described = __ck::tuple_of(name, value);
    return *this;
  }
  object described;
  const char* name;
};
namespace literals {
inline arg operator""_a(const char* name, size_t) { return arg(name); }
}

template <class... Parameters> struct Overload {
  template <class Result> auto operator()(Result (*body)(Parameters...)) const { return body; }
};
template <class... Parameters> constexpr Overload<Parameters...> overload_cast;

// Every operation on a tensor needs the GIL, so it stays held.
struct gil_scoped_release {};
template <class...> struct call_guard {};

class module_ {
public:
  struct Attribute {
    template <class T> void operator=(const T& value) {
      __ck::service("assign", {module, __ck::to_python(name), __ck::to_python(value)});
    }
    object module;
    const char* name;
  };
  Attribute attr(const char* name) { return {module, name}; }
  Attribute doc() { return attr("__doc__"); }

  template <class Body, class... Extra>
  module_& def(const char* name, Body body, const Extra&... extra) {
    define(name, __ck::bound(body), {describe(extra)...});
    return *this;
  }
  object module;

private:
  void define(const char* name, __ck::Function*, std::initializer_list<object> extra);
  static object describe(const char* doc) { return __ck::to_python(doc); }
  static object describe(const arg& named) { return named.described; }
  template <class... Guards> static object describe(call_guard<Guards...>) { return {}; }
};
using module = module_;

}  // namespace pybind11

namespace py = pybind11;

namespace torch {
template <class Body> Body wrap_pybind_function(Body body) { return body; }
}

#define PYBIND11_MODULE(name, variable) \
  extern "C" __attribute__((visibility("default"))) void __ck_bind(::pybind11::module_& variable)
