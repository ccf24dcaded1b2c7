// A stand-in for NVIDIA's driver, which hands every call to Python, and for XLA's GPU runtime,
// which would give a handler its stream.
#include <cstdint>

#include "xla/ffi/api/c_api.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Listeners {
  int (*load)(const char* image);
  int (*find)(const char* image, const char* name);
  int (*launch)(const char* name, const unsigned* sizes, unsigned shared_bytes, void* stream,
                void** arguments);
  void (*buffer)(void* data, int64_t rank, const int64_t* dims, int dtype);
  XLA_FFI_Error* (*handler)(XLA_FFI_CallFrame*);
  void* stream;
};

static Listeners listeners;

EXPORT void listen(const Listeners* given) { listeners = *given; }

// A library's handle is its image, and a kernel's is a copy of its name.
EXPORT int cuLibraryLoadData(const void** library, const char* image, void*, void*, unsigned, void*,
                             void*, unsigned) {
  *library = image;
  return listeners.load(image);
}

EXPORT int cuLibraryGetKernel(const void** kernel, const char* library, const char* name) {
  *kernel = __builtin_strdup(name);
  return listeners.find(library, name);
}

EXPORT int cuLaunchKernel(const char* kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned shared_bytes, void* stream,
                          void** arguments, void** extra) {
  const unsigned sizes[] = {gx, gy, gz, bx, by, bz};
  return extra != nullptr ? 1 : listeners.launch(kernel, sizes, shared_bytes, stream, arguments);
}

EXPORT int cuGetErrorName(int status, const char** name) {
  *name = status == 209 ? "CUDA_ERROR_NO_BINARY_FOR_GPU" : "CUDA_ERROR_INVALID_VALUE";
  return 0;
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* arguments) {
  arguments->stream = listeners.stream;
  return nullptr;
}

static void report(void** buffers, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const auto* buffer = static_cast<XLA_FFI_Buffer*>(buffers[i]);
    listeners.buffer(buffer->data, buffer->rank, buffer->dims, buffer->dtype);
  }
}

// XLA calls this on a CPU. It calls the real handler as XLA would on a GPU.
EXPORT XLA_FFI_Error* handler_on_a_cpu(XLA_FFI_CallFrame* frame) {
  const bool asks_for_metadata = frame->extension_start != nullptr &&
                                 frame->extension_start->type == XLA_FFI_Extension_Metadata;
  if (asks_for_metadata) return listeners.handler(frame);
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_CallFrame with_a_stream = *frame;
  with_a_stream.api = &api;
  report(frame->args.args, frame->args.size);
  report(frame->rets.rets, frame->rets.size);
  return listeners.handler(&with_a_stream);
}
