# frozen_string_literal: true

require "csv"
require_relative "table_columns"

# Reads a CSV file of numbers, however it was saved: with or without a header, a title, a row of sums or a byte
# order mark, split by commas, semicolons or tabs, with any line ending, and with blank lines anywhere.
class NumberTable
  class Error < StandardError; end

  SEPARATORS = [";", "\t", "|", ","].freeze
  NUMBER = /\A[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?\z/i
  WITHOUT_PADDING = /[^[:space:]"](.*[^[:space:]"])?/m

  # The rows, as Arrays of Floats.
  def self.read(path) = new(path).rows

  def initialize(path)
    @path = path
    @text = File.read(path, mode: "rt:bom|utf-8:utf-8")
    check_text
    last = @text.lines.grep(/\d/).grep_v(/\A#/).last.to_s
    @separator = SEPARATORS.find { |separator| last.include?(separator) } || ","
  rescue SystemCallError => e
    raise Error, "cannot read #{path}: #{e.class.new.message}"
  rescue EncodingError => e
    raise Error, "#{path} is damaged: #{e.message}"
  end

  def rows
    lines = data_lines
    width = lines.map { |cells, _| cells.size }.tally.max_by(&:last).first
    table = lines.map do |cells, line|
      raise Error, "#{@path}, line #{line}: #{cells.size} cells, where other rows have #{width}" if cells.size != width

      cells.map.with_index(1) { |cell, column| number(cell) || complain(cell, line, column) }
    end
    check_decimal_marks(lines)
    total?(table) ? table[...-1] : table
  end

  private

  # Whether the last row adds up the others, as nearly as a spreadsheet shows it.
  def total?(table)
    table.size > 2 && table.last.any?(&:nonzero?) &&
      table.transpose.all? { |*above, last| (above.sum - last).abs <= 1e-3 * last.abs }
  end

  def check_text
    line = @text.each_line.find_index { |text| !text.valid_encoding? || text.include?("\0") }
    raise Error, "#{@path}, line #{line + 1}: this is not UTF-8 text. Save the file as CSV in UTF-8." if line
  end

  # The rows under the headings, with only the columns that hold data.
  def data_lines
    all = filled_lines
    headings = all.map(&:first).take_while { |cells| heading?(cells) }
    lines = all.drop(headings.size)
    raise Error, "#{@path} has no rows of numbers that are split by commas, semicolons, tabs or bars" if lines.empty?

    columns = TableColumns.new(headings, lines.map(&:first))
    raise Error, "#{@path}: #{columns.fault}" if columns.fault

    range = columns.range
    lines.map { |cells, line| [cells[range] || [], line] }
  end

  # The cells and the line number of each row that is neither blank nor a comment.
  def filled_lines
    line = 1
    csv = CSV.new(@text, col_sep: @separator, liberal_parsing: true)
    rows = csv.map do |cells|
      trimmed = cells.map { |cell| cell.to_s[WITHOUT_PADDING] || "" }
      [trimmed, line].tap { line += csv.line.count("\n") }
    end
    rows.reject { |cells, _| cells.all?(&:empty?) || comment?(cells) }
  rescue CSV::MalformedCSVError => e
    raise Error, "#{@path}: #{e.message}"
  end

  # A spreadsheet's error, such as #N/A, starts the same way.
  def comment?(cells) = cells.first.start_with?("#") && cells.none? { |cell| number(cell) }

  # A row with any number in it is data, so that a bad cell in the first row is still named.
  def heading?(cells) = cells.none? { |cell| number(cell) } || numbered_header?(cells)

  # pandas calls unnamed columns 0, 1, 2 and so on, after an empty cell for its index. The last may have a name.
  def numbered_header?(cells)
    has_index = cells.first.empty?
    *names, last = cells.drop(has_index ? 1 : 0)
    return false unless names.size >= (has_index ? 1 : 4) && names == Array.new(names.size, &:to_s)

    last == names.size.to_s || !number(last)
  end

  # Where commas do not split the cells, a comma is the decimal mark.
  def number(cell)
    text = cell.tr("\u2212", "-")
    text = text.tr(",", ".") unless @separator == ","
    value = text.sub(/\.(?!\d)/, "").to_f if NUMBER.match?(text)
    value if value&.finite?
  end

  # In a file with both marks, one of them groups thousands.
  def check_decimal_marks(lines)
    comma, point = %w[, .].map { |mark| lines.find { |cells, _| cells.any? { |cell| cell.include?(mark) } }&.last }
    return unless comma && point

    raise Error, "#{@path} has a comma in a number on line #{comma}, and a point on line #{point}. " \
                 "Save it with one decimal mark, and no separator of thousands."
  end

  def complain(cell, line, column)
    found = cell.empty? ? "an empty cell" : cell.inspect
    raise Error, "#{@path}, line #{line}, column #{column}: #{found} is not a number"
  end
end
