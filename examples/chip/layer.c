// Computes one convolution or linear layer under :requant from its header, and checks every sum
// and every output:
//
//     cc -I vectors/LAYER -o layer examples/chip/layer.c && ./layer
#include "layer.h"

#include <stdio.h>

#if !LAYER(is_simple)
#error "this takes a 1-D or 2-D convolution or a linear layer, with :requant and a plain MAC"
#endif

static int64_t clamped(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
}

// Saturates or wraps, as the accumulator does.
static int64_t in_accumulator(int64_t value) {
    int64_t half = INT64_C(1) << (LAYER(accumulator_bits) - 1);
    if (LAYER(accumulator_wraps)) return ((value + half) & (2 * half - 1)) - half;
    return clamped(value, -half, half - 1);
}

// Shifts right, to nearest with ties up.
static int64_t shifted(int64_t value, int places) {
    return (value + ((INT64_C(1) << places) >> 1)) >> places;
}

static int64_t sum_of(int sample, int channel, int row, int column) {
    int group_inputs = LAYER(input_channels) / LAYER(groups);
    int group = channel / (LAYER(output_channels) / LAYER(groups));
    int term = channel * (LAYER(weight_size) / LAYER(output_channels));
    int64_t sum = 0;
    for (int summed = 0; summed < group_inputs; summed++) {
        int plane = sample * LAYER(input_channels) + group * group_inputs + summed;
        for (int down = 0; down < LAYER(kernel_height); down++) {
            for (int across = 0; across < LAYER(kernel_width); across++, term++) {
                int y = row * LAYER(stride_height) + down * LAYER(dilation_height);
                int x = column * LAYER(stride_width) + across * LAYER(dilation_width);
                y -= LAYER(padding_top);
                x -= LAYER(padding_left);
                if (y < 0 || y >= LAYER(input_height) || x < 0 || x >= LAYER(input_width)) continue;
                int place = (plane * LAYER(input_height) + y) * LAYER(input_width) + x;
                int64_t input = LAYER(input)[place] - LAYER(input_zero_point)[0];
                int64_t weight = LAYER(weight)[term] - LAYER(weight_zero_point)[channel];
                sum = in_accumulator(sum + input * weight);
            }
        }
    }
    return sum;
}

static int64_t requantised(int64_t sum, int channel) {
    int64_t total = clamped(sum + LAYER(bias)[channel], INT32_MIN, INT32_MAX);
    int64_t multiplier = LAYER(multiplier)[channel];
    int shift = LAYER(shift)[channel];
    int64_t scaled;
    if (LAYER(roundings) == 1) {
        scaled = shifted(total * multiplier, 31 - shift);
    } else if (shift >= 0) {
        scaled = shifted(clamped(total * (1 << shift), INT32_MIN, INT32_MAX) * multiplier, 31);
    } else {
        scaled = shifted(total * multiplier, 31);
        // The second rounding has its ties away from zero.
        scaled = scaled < 0 ? -shifted(-scaled, -shift) : shifted(scaled, -shift);
    }
    return clamped(scaled + LAYER(output_zero_point)[0], LAYER(lowest_code), LAYER(highest_code));
}

int main(void) {
    int mismatches = 0;
    for (int index = 0; index < LAYER(output_size); index++) {
        int pixel = index % (LAYER(output_height) * LAYER(output_width));
        int plane = index / (LAYER(output_height) * LAYER(output_width));
        int channel = plane % LAYER(output_channels);
        int64_t sum = sum_of(plane / LAYER(output_channels), channel, pixel / LAYER(output_width),
                             pixel % LAYER(output_width));
        if (sum != LAYER(sums)[index] || requantised(sum, channel) != LAYER(output)[index]) {
            mismatches++;
        }
    }
    if (mismatches) {
        printf("%d of %d outputs differ.\n", mismatches, LAYER(output_size));
        return 1;
    }
    printf("All %d outputs match.\n", LAYER(output_size));
    return 0;
}
