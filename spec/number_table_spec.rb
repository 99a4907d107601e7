# frozen_string_literal: true

require_relative "../examples/support/number_table"

RSpec.describe NumberTable do
  table = [[1.5, 20.0, 0.0], [-2.0, 7.25, 1.0], [3.0, 9.0, 1.0]]
  plain = "1.5,20,0\n-2,7.25,1\n3,9,1\n"
  numbered = ->(first) { plain.lines.map.with_index(first) { |line, index| "#{index},#{line}" }.join }

  def read(bytes)
    Dir.mktmpdir { |folder| described_class.read(File.join(folder, "data.csv").tap { File.binwrite(_1, bytes) }) }
  end

  {
    "a title, a header and a comment" => "Größen\n\na,b,label\n#{plain}# saved; version 2\n",
    "a header and padding on both sides" => ",a,b,label,,\n#{plain.gsub(/^(.+)$/, ',\1,,')}",
    "a stray separator after one row" => plain.sub("\n", ",\n"),
    "a row of sums" => "#{plain}2.5,36.25,2\n",
    "old Mac line ends" => plain.tr("\n", "\r"),
    "tabs in UTF-16" => "\uFEFF#{plain.tr(",", "\t").gsub("\n", "\r\n")}".encode("UTF-16BE"),
    "decimal commas" => "sep=;\n#{plain.tr(",.", ";,")}",
    "pandas's index" => ",a,b,label\n#{numbered.call(0)}",
    "pandas's index and numbered columns" => ",0,1,2\n#{numbered.call(0)}",
    "R's row names" => "\"a\",\"b\",\"label\"\n#{numbered.call(1)}",
    "a long run of spaces" => "a#{" " * 200_000}a,b,label\n#{plain}"
  }.each do |name, bytes|
    it("reads a file with #{name}") { expect(read(bytes)).to eq(table) }
  end

  {
    "no labels" => [plain.gsub(/\d$/, ""), /column 3 is empty in every row/],
    "no labels, under a title" => ["My data,,\n#{plain.gsub(/\d$/, '""')}", /column 3 is empty in every row/],
    "no labels, under a header" => ["a,b,label\n#{plain.gsub(/\d$/, " ")}", /column 3, "label", is empty/],
    "rows that end before the label" => ["a,b,label\n#{plain.gsub(/,\d$/, "")}", /column 3, "label", is empty/],
    "the labels first" => ["Label,a,b\n#{plain}", /column 1 is "Label", but the labels must be in the last/],
    "one label missing" => [plain.sub(/1$/, ""), /line 2, column 3: an empty cell/],
    "separators of thousands" => ["#{plain.tr(",", "\t")}1,234\t5\t0\n", /a comma in a number on line 4, and a point on line 1/],
    "Latin-1" => ["#{plain}größe\n".encode("ISO-8859-1"), /line 4: this is not UTF-8/],
    "UTF-16 with no byte order mark" => [plain.encode("UTF-16LE"), /line 1: this is not UTF-8/],
    "UTF-16 that is cut short" => ["\uFEFF#{plain}".encode("UTF-16LE").b.chop, /is damaged/],
    "spaces between the cells" => [plain.tr(",", " "), /no rows of numbers that are split by/]
  }.each do |name, (bytes, message)|
    it("names the cause in a file with #{name}") { expect { read(bytes) }.to raise_error(NumberTable::Error, message) }
  end
end
