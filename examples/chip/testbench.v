// Runs mac.v on the vectors of one convolution or linear layer under :requant, and checks every
// sum and every output:
//
//     iverilog -I vectors/LAYER -o testbench examples/chip/testbench.v examples/chip/mac.v
//     vvp testbench +vectors=vectors/LAYER
module testbench;
  `include "layer.vh"

`ifndef SIMPLE_INTEGER_LAYER
  initial $fatal(1, "%s%s", "this testbench takes a 1-D or 2-D convolution or a linear layer, ",
                 "under :requant, with exact products and a sum in order");
`else
  localparam GROUP_INPUTS = INPUT_CHANNELS / GROUPS;
  localparam GROUP_OUTPUTS = OUTPUT_CHANNELS / GROUPS;
  localparam OPERAND_BITS = 1 + (INPUT_BITS > WEIGHT_BITS ? INPUT_BITS : WEIGHT_BITS);

  reg [INPUT_BITS-1:0] inputs[0:INPUT_SIZE-1], input_zero_point[0:0];
  reg [WEIGHT_BITS-1:0] weights[0:WEIGHT_SIZE-1], weight_zero_points[0:OUTPUT_CHANNELS-1];
  reg [OUTPUT_BITS-1:0] outputs[0:OUTPUT_SIZE-1], output_zero_point[0:0];
  reg [SUMS_BITS-1:0] sums[0:OUTPUT_SIZE-1];
  reg [31:0] biases[0:OUTPUT_CHANNELS-1], multipliers[0:OUTPUT_CHANNELS-1];
  reg [7:0] shifts[0:OUTPUT_CHANNELS-1];

  reg clock = 0, first;
  reg signed [OPERAND_BITS-1:0] x, weight;
  wire signed [ACCUMULATOR_BITS-1:0] sum;
  reg signed [31:0] finished_sum, zero_point;
  wire signed [31:0] code;
  integer sample, channel, row, column;  // of the output

  mac #(OPERAND_BITS, ACCUMULATOR_BITS, ACCUMULATOR_WRAPS) adder (clock, first, x, weight, sum);
  requantiser #(ROUNDINGS, LOWEST_CODE, HIGHEST_CODE) scaler (
      finished_sum, biases[channel], multipliers[channel], shifts[channel], zero_point, code
  );

  function integer value_of(input [31:0] pattern, input integer bits, is_signed);
    value_of = is_signed && pattern[bits-1] ? pattern - (1 << bits) : pattern;
  endfunction

  // Gives the MAC the terms of one output: by input channel, then down and across the kernel.
  task add_terms;
    integer summed, down, across, y, z, plane, term;
    begin
      term = 0;
      for (summed = 0; summed < GROUP_INPUTS; summed = summed + 1)
      for (down = 0; down < KERNEL_HEIGHT; down = down + 1)
      for (across = 0; across < KERNEL_WIDTH; across = across + 1) begin
        plane = sample * INPUT_CHANNELS + channel / GROUP_OUTPUTS * GROUP_INPUTS + summed;
        y = row * STRIDE_HEIGHT + down * DILATION_HEIGHT - PADDING_TOP;
        z = column * STRIDE_WIDTH + across * DILATION_WIDTH - PADDING_LEFT;
        if (y < 0 || y >= INPUT_HEIGHT || z < 0 || z >= INPUT_WIDTH) x = 0;
        else
          x = value_of(inputs[(plane*INPUT_HEIGHT+y)*INPUT_WIDTH+z], INPUT_BITS, INPUT_SIGNED)
              - input_zero_point[0];
        weight = value_of(weights[channel*(WEIGHT_SIZE/OUTPUT_CHANNELS)+term], WEIGHT_BITS,
                          WEIGHT_SIGNED) - weight_zero_points[channel];
        first = term == 0;
        term = term + 1;
        #1 clock = 1;
        #1 clock = 0;
      end
    end
  endtask

  reg [8*1024-1:0] folder;
  integer index = 0, mismatches = 0;

  initial begin
    if (!$value$plusargs("vectors=%s", folder)) $fatal(1, "give +vectors=FOLDER");
    $readmemh({folder, "/input.memh"}, inputs);
    $readmemh({folder, "/input_zero_point.memh"}, input_zero_point);
    $readmemh({folder, "/weight.memh"}, weights);
    $readmemh({folder, "/weight_zero_point.memh"}, weight_zero_points);
    $readmemh({folder, "/bias.memh"}, biases);
    $readmemh({folder, "/multiplier.memh"}, multipliers);
    $readmemh({folder, "/shift.memh"}, shifts);
    $readmemh({folder, "/sums.memh"}, sums);
    $readmemh({folder, "/output.memh"}, outputs);
    $readmemh({folder, "/output_zero_point.memh"}, output_zero_point);
    zero_point = output_zero_point[0];

    for (sample = 0; sample < SAMPLES; sample = sample + 1)
    for (channel = 0; channel < OUTPUT_CHANNELS; channel = channel + 1)
    for (row = 0; row < OUTPUT_HEIGHT; row = row + 1)
    for (column = 0; column < OUTPUT_WIDTH; column = column + 1) begin
      add_terms;
      finished_sum = sum;
      #1;
      // A file that could not be read leaves unknown bits, which must not pass for a match.
      if ((sum == sums[index] && code[OUTPUT_BITS-1:0] == outputs[index]) !== 1'b1) begin
        if (mismatches < 10)
          $display("output [%0d, %0d, %0d, %0d]: sum %h and code %h, and not %h and %h", sample,
                   channel, row, column, sum, code[OUTPUT_BITS-1:0], sums[index], outputs[index]);
        mismatches = mismatches + 1;
      end
      index = index + 1;
    end
    if (mismatches) $fatal(1, "%0d of %0d outputs differ", mismatches, index);
    $display("All %0d outputs match.", index);
    $finish(0);
  end
`endif
endmodule
