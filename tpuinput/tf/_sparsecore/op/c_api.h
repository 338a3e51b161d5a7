// The part of TensorFlow's stable C API that the op uses.
//
// The functions are looked up in the TensorFlow that loads this library. So one binary serves every
// release, and building it needs none.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tpuinput::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;

enum Code : int { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8 };
enum DataType : int { kFloat = 1, kInt32 = 3, kInt64 = 9, kBool = 10, kUint32 = 22, kUint64 = 23 };

// Each is TF_ and its name.
#define TPUINPUT_TF_FUNCTIONS(F)                                                                  \
  F(NewStatus, Status*())                                                                         \
  F(DeleteStatus, void(Status*))                                                                  \
  F(SetStatus, void(Status*, Code, const char*))                                                  \
  F(GetCode, Code(const Status*))                                                                 \
  F(NewOpDefinitionBuilder, OpBuilder*(const char*))                                              \
  F(OpDefinitionBuilderAddAttr, void(OpBuilder*, const char*))                                    \
  F(OpDefinitionBuilderAddInput, void(OpBuilder*, const char*))                                   \
  F(OpDefinitionBuilderAddOutput, void(OpBuilder*, const char*))                                  \
  F(OpDefinitionBuilderSetShapeInferenceFunction, void(OpBuilder*, void (*)(void*, Status*)))     \
  F(ShapeInferenceContextSetUnknownShape, void(void*, Status*))                                   \
  F(RegisterOpDefinition, void(OpBuilder*, Status*))                                              \
  F(NewKernelBuilder, KernelBuilder*(const char*, const char*, void* (*)(Construction*),          \
                                     void (*)(void*, Context*), void (*)(void*)))                 \
  F(RegisterKernelBuilder, void(const char*, KernelBuilder*, Status*))                            \
  F(OpKernelConstruction_GetAttrSize,                                                             \
    void(Construction*, const char*, int32_t*, int32_t*, Status*))                                \
  F(OpKernelConstruction_GetAttrInt64, void(Construction*, const char*, int64_t*, Status*))       \
  F(OpKernelConstruction_GetAttrInt64List,                                                        \
    void(Construction*, const char*, int64_t*, int, Status*))                                     \
  F(OpKernelConstruction_GetAttrStringList,                                                       \
    void(Construction*, const char*, char**, size_t*, int, void*, size_t, Status*))               \
  F(OpKernelConstruction_Failure, void(Construction*, Status*))                                   \
  F(OpKernelContext_Failure, void(Context*, Status*))                                             \
  F(NumInputs, int(Context*))                                                                     \
  F(GetInput, void(Context*, int, Tensor**, Status*))                                             \
  F(SetOutput, void(Context*, int, const Tensor*, Status*))                                       \
  F(NewTensor,                                                                                    \
    Tensor*(DataType, const int64_t*, int, void*, size_t, void (*)(void*, size_t, void*), void*)) \
  F(DeleteTensor, void(Tensor*))                                                                  \
  F(TensorType, DataType(const Tensor*))                                                          \
  F(TensorData, void*(const Tensor*))                                                             \
  F(TensorElementCount, int64_t(const Tensor*))                                                   \
  F(NumDims, int(const Tensor*))                                                                  \
  F(Dim, int64_t(const Tensor*, int))

template <typename Signature>
using Pointer = Signature*;

#define TPUINPUT_DECLARE(name, ...) inline Pointer<__VA_ARGS__> name;
TPUINPUT_TF_FUNCTIONS(TPUINPUT_DECLARE)
#undef TPUINPUT_DECLARE

// Returns false if this process has no TensorFlow, or one that lacks a function.
bool FindFunctions();

}  // namespace tpuinput::tf
