#pragma once

#include "matrix.h"

namespace pk {

// values = (values + std * noise) * scale, with the noise found at `position` in the key's stream.
// `stored` is the type that the values will be kept in.
template <class T>
void add_noise_at(T* values, int64_t count, int64_t position, DType stored, double std,
                  double scale, const Key& key);

}  // namespace pk
