# frozen_string_literal: true

require_relative "number_table"

# Labelled rows from a CSV file, scaled and split. A sample is an Array of inputs and the number of its class.
class Dataset
  HELD_OUT = 5
  MOST_CLASSES = 1000

  attr_reader :training, :held_out, :features, :classes

  def initialize(path)
    rows = NumberTable.read(path)
    *columns, labels = rows.transpose
    kinds = labels.uniq.sort
    check(path, rows, kinds)
    @features = columns.size
    @classes = kinds.size
    samples = columns.map { |column| scale(column) }.transpose.zip(labels.map { |label| kinds.index(label) })
    @held_out, @training = samples.partition.with_index { |_, index| held_out?(index) }
  end

  def to_s = "#{training.size} rows to train on, #{held_out.size} held out, #{features} features, #{classes} classes"

  # The block gives the class of some inputs.
  def score
    right = held_out.count { |inputs, label| yield(inputs) == label }
    format("held-out accuracy %<percent>.2f%% (%<right>d of %<all>d)",
           percent: 100.0 * right / held_out.size, right:, all: held_out.size)
  end

  private

  def held_out?(index) = index % HELD_OUT == HELD_OUT - 1

  def check(path, rows, kinds)
    problem =
      if rows.size < HELD_OUT then "needs at least #{HELD_OUT} rows, and has #{rows.size}"
      elsif rows.first.size < 2 then "needs at least one column before the label"
      elsif !kinds.size.between?(2, MOST_CLASSES) then "needs 2 to #{MOST_CLASSES} labels, and has #{kinds.size}"
      end
    raise NumberTable::Error, "#{path} #{problem}" if problem
  end

  # To a mean of 0 and a range of 2, going by the training rows alone.
  def scale(column)
    known = column.reject.with_index { |_, index| held_out?(index) }
    mean = known.sum / known.size
    half_range = (known.max - known.min) / 2
    column.map { |value| half_range.zero? ? 0.0 : (value - mean) / half_range }
  end
end
