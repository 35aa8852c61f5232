// The arithmetic of an integer-only layer: a multiply-accumulate unit, and the requantiser after it.

// Adds one product on each clock. The operands are codes less their zero points.
module mac #(
    parameter OPERAND_BITS = 9,
    parameter SUM_BITS = 32,
    parameter WRAPS = 0  // or else it saturates
) (
    input clock,
    input first,  // this term starts a new sum
    input signed [OPERAND_BITS-1:0] x,
    input signed [OPERAND_BITS-1:0] weight,
    output reg signed [SUM_BITS-1:0] sum
);
  localparam signed [63:0] HIGHEST = (64'sd1 <<< (SUM_BITS - 1)) - 1;
  localparam signed [63:0] LOWEST = -HIGHEST - 1;

  reg signed [63:0] exact;

  always @(posedge clock) begin
    exact = x * weight;
    if (!first) exact = exact + sum;
    if (!WRAPS && exact > HIGHEST) sum <= HIGHEST;
    else if (!WRAPS && exact < LOWEST) sum <= LOWEST;
    else sum <= exact;
  end
endmodule

// Takes a finished sum to the output's code.
module requantiser #(
    parameter ROUNDINGS = 2,  // 2 for :requant, and 1 for :requant1
    parameter LOWEST_CODE = 0,
    parameter HIGHEST_CODE = 255
) (
    input signed [31:0] sum,
    input signed [31:0] bias,
    input signed [31:0] multiplier,
    input signed [7:0] shift,
    input signed [31:0] zero_point,
    output reg signed [31:0] code
);
  function signed [63:0] clamped(input signed [63:0] value, low, high);
    clamped = value < low ? low : value > high ? high : value;
  endfunction

  function signed [63:0] in_32_bits(input signed [63:0] value);
    in_32_bits = clamped(value, -64'sd2147483648, 64'sd2147483647);
  endfunction

  // Shifts right, to nearest with ties up.
  function signed [63:0] shifted(input signed [63:0] value, input integer places);
    shifted = (value + ((64'sd1 <<< places) >>> 1)) >>> places;
  endfunction

  reg signed [63:0] total, scaled;

  always @* begin
    total = in_32_bits(sum + bias);
    if (ROUNDINGS == 1) scaled = shifted(total * multiplier, 31 - shift);
    else if (shift >= 0) scaled = shifted(in_32_bits(total <<< shift) * multiplier, 31);
    else begin
      scaled = shifted(total * multiplier, 31);
      // The second rounding has its ties away from zero.
      scaled = scaled < 0 ? -shifted(-scaled, -shift) : shifted(scaled, -shift);
    end
    code = clamped(scaled + zero_point, LOWEST_CODE, HIGHEST_CODE);
  end
endmodule
