#pragma once

#include "matrix.h"

namespace pk {

// values = (values + std * noise, rounded to std's grid) * scale, with the noise found at
// `position` in the key's stream and in those of `earlier`.
template <class T>
void add_noise_at(T* values, int64_t count, int64_t position, double std, double scale,
                  const Key& key, const std::vector<Band>& earlier = {});

}  // namespace pk
