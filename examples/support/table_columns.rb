# frozen_string_literal: true

# Finds the columns of a table that hold data. Spreadsheets pad rows with empty cells on either side, and pandas and R
# put the rows' numbers first.
class TableColumns
  LABEL = /\A(label|target)\z/i

  # +headings+ and +rows+ are Arrays of cells. The header is the last heading that has more than a title.
  def initialize(headings, rows)
    @header = headings.reverse.find { |cells| filled(cells).size > 1 }
    @rows = rows
    @first, @last = rows.flat_map { |cells| filled(cells).minmax }.minmax
  end

  def range = (row_numbers? ? @first + 1 : @first)..@last

  # The last column holds the labels, so an empty one counts as padding only if a header ends before it.
  def fault
    if @header
      header_fault
    elsif @rows.all? { |cells| cells.size > @last + 1 }
      "column #{@last + 2} is empty in every row. Fill in the labels, or remove the separator that ends each line."
    end
  end

  private

  def header_fault
    named = filled(@header).last
    label = @header.rindex { |name| name.match?(LABEL) } || named
    if named > @last then "column #{named + 1}, #{@header[named].inspect}, is empty in every row"
    elsif label < named then "column #{label + 1} is #{@header[label].inspect}, but the labels must be in the last"
    end
  end

  def filled(cells) = cells.each_index.reject { |index| cells[index].empty? }

  # The header gives such a column an empty name, or leaves it out.
  def row_numbers?
    return false unless @header

    cells = @rows.map { |row| row[@first].to_s }
    return cells.all?(/\A\d+\z/) if @header[@first] == ""

    @header.size == @last && cells == (1..cells.size).map(&:to_s)
  end
end
