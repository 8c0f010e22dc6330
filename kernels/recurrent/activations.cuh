// The activations of RNN, GRU and LSTM, by their ONNX names. gpurt/prims/recurrent/activations.py lists them.
#pragma once

#include "elementwise/scalar.cuh"

enum class Activation {
  Relu,
  Tanh,
  Sigmoid,
  Affine,
  LeakyRelu,
  ThresholdedRelu,
  ScaledTanh,
  HardSigmoid,
  Elu,
  Softsign,
  Softplus,
};

template <class Real>
__device__ inline Real clamp(Real x, Real low, Real high) {
  return scalar::minimum(scalar::maximum(x, low), high);
}

// `function` is a constant wherever this is inlined.
template <class Real>
__device__ __forceinline__ Real activate(Activation function, Real x, Real alpha, Real beta) {
  switch (function) {
    case Activation::Relu: return scalar::maximum(x, Real(0));
    case Activation::Tanh: return tanh(x);
    case Activation::Sigmoid: return scalar::sigmoid(x);
    case Activation::Affine: return x * alpha + beta;
    case Activation::LeakyRelu: return x < 0 ? x * alpha : x;
    case Activation::ThresholdedRelu: return x > alpha ? x : 0;
    case Activation::ScaledTanh: return tanh(x * beta) * alpha;
    case Activation::HardSigmoid: return clamp(x * alpha + beta, Real(0), Real(1));
    case Activation::Elu: return x < 0 ? alpha * expm1(x) : x;
    case Activation::Softsign: return x / (fabs(x) + 1);
    default: return scalar::maximum(x, Real(0)) + log1p(exp(-fabs(x)));
  }
}
