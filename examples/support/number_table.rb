# frozen_string_literal: true

require "csv"

# Reads a CSV file of numbers, however it was saved: with or without a header, a title or a byte order mark,
# split by commas, semicolons or tabs, with any line ending, and with blank lines anywhere.
class NumberTable
  class Error < StandardError; end

  SEPARATORS = [";", "\t", "|", ","].freeze
  NUMBER = /\A[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?\z/i

  # The rows, as Arrays of Floats.
  def self.read(path) = new(path).rows

  def initialize(path)
    @path = path
    text = File.read(path, mode: "rb:bom|utf-8").encode("UTF-8", invalid: :replace).scrub
    @text = text.gsub(/\r\n?/, "\n")
    last = @text.lines.grep(/\d/).last.to_s
    @separator = SEPARATORS.find { |separator| last.include?(separator) } || ","
  rescue SystemCallError => e
    raise Error, "cannot read #{path}: #{e.class.new.message}"
  end

  def rows
    lines = without_empty_columns(filled_lines.drop_while { |cells, _| heading?(cells) })
    raise Error, "#{@path} has no rows of numbers" if lines.empty?

    width = lines.map { |cells, _| cells.size }.tally.max_by(&:last).first
    lines.map do |cells, line|
      raise Error, "#{@path}, line #{line}: #{cells.size} cells, where other rows have #{width}" if cells.size != width

      cells.map.with_index(1) { |cell, column| number(cell) || complain(cell, line, column) }
    end
  end

  private

  # The cells and the line number of each row that is neither blank nor a comment.
  def filled_lines
    line = 1
    csv = CSV.new(@text, col_sep: @separator, liberal_parsing: true)
    rows = csv.map do |cells|
      trimmed = cells.map { |cell| cell.to_s.gsub(/\A[[:space:]"]+|[[:space:]"]+\z/, "") }
      [trimmed, line].tap { line += csv.line.count("\n") }
    end
    rows.reject { |cells, _| cells.all?(&:empty?) || comment?(cells) }
  rescue CSV::MalformedCSVError => e
    raise Error, "#{@path}: #{e.message}"
  end

  # A spreadsheet's error, such as #N/A, starts the same way.
  def comment?(cells) = cells.first.start_with?("#") && cells.none? { |cell| number(cell) }

  # Spreadsheets pad rows with empty cells on either side.
  def without_empty_columns(lines)
    used = lines.flat_map { |cells, _| cells.each_index.reject { |index| cells[index].empty? }.minmax }
    lines.map { |cells, line| [cells[used.min..used.max] || [], line] }
  end

  # A row with any number in it is data, so that a bad cell in the first row is still named. The exception is
  # the header that pandas writes for unnamed columns: 0, 1, 2 and so on.
  def heading?(cells)
    counts_up = cells.size > 4 && cells[0..-2] == (0...(cells.size - 1)).map(&:to_s)
    cells.none? { |cell| number(cell) } || (counts_up && (cells.last == (cells.size - 1).to_s || !number(cells.last)))
  end

  # Where commas do not split the cells, a comma is the decimal mark.
  def number(cell)
    text = cell.tr("\u2212", "-")
    text = text.tr(",", ".") unless @separator == ","
    value = text.sub(/\.(?!\d)/, "").to_f if NUMBER.match?(text)
    value if value&.finite?
  end

  def complain(cell, line, column)
    found = cell.empty? ? "an empty cell" : cell.inspect
    raise Error, "#{@path}, line #{line}, column #{column}: #{found} is not a number"
  end
end
