# frozen_string_literal: true

require "json"
require "open3"
require "optparse"
require "stringio"
require_relative "../../lib/ignis/collective/cli"

# Runs `ignis-collective bench` for each target of a subclass, and prints its worst row as a line of Markdown.
class Judge
  C = Ignis::Collective
  NoPeer = Class.new(StandardError)
  COMMAND = File.expand_path("../../exe/ignis-collective", __dir__)
  # These targets are for one call that is repeated. bench/calls.rb has those for changing tensors.
  REPEATING = %w[--tensors 1 --json].freeze

  # +files+ are the subclass's own options.
  def self.main(*files)
    options = {}
    parser = OptionParser.new
    [*files, "only", "rows"].each { |name| parser.on("--#{name} VALUE") }
    parser.parse!(into: options)
    puts "| case | target | worst measured | at | met |", "|---|---|---|---|---|"
    new(**options).run
  end

  def initialize(only: "", rows: File::NULL)
    @only = Regexp.new(only)
    @log = File.open(rows, "w")
    @measured = {}
  end

  private

  def near_floor(name, limit, &rows) = judge(name, "%.2f x floor", ..limit, rows) { |row| row[:floor_ratio] }

  def judge(name, unit, range, rows, &figure)
    return unless name.match?(@only)

    worst = range.end ? rows.call.max_by(&figure) : rows.call.min_by(&figure)
    value = figure.call(worst)
    target = "#{range.end ? "at most" : "at least"} #{format(unit, range.end || range.begin)}"
    cells = [name, target, format("%.2f", value), describe(worst), range.cover?(value) ? "yes" : "NO"]
    puts "| #{cells.join(" | ")} |"
    $stdout.flush
  rescue NoPeer
    puts "| #{name} | no peer's time | | | |"
  end

  def describe(row)
    [row[:type], row[:size]&.then { size_text(_1) }, row[:time_us]&.then { "#{_1.round(1)} us" }].compact.join(", ")
  end

  # The least microseconds in a file of peers, by the values of these fields.
  def times_in(file, fields: %w[peer device ranks bytes])
    lines = File.readlines(file).map { |line| JSON.parse(line) }
    times = lines.group_by { |line| line.values_at(*fields) }.transform_values { |same| same.map { _1["us"] }.min }
    Hash.new { raise NoPeer }.update(times)
  end

  # The lines of JSON that a command prints.
  def rows_from(*command)
    out, status = Open3.capture2(*command)
    abort "failed: #{command.join(" ")}" unless status.success?
    out.lines.map { |line| JSON.parse(line, symbolize_names: true) }
  end

  def size_text(bytes) = bytes < 1024 ? "#{bytes} B" : "#{bytes >> 10} KiB"

  def bench(command, variables = {})
    @measured[[command, variables]] ||= begin
      ENV.update(variables)
      out = StringIO.new
      arguments = ["bench", *command.split, *REPEATING]
      abort "failed: #{command}\n#{out.string}" unless C::CLI.run(arguments, out:).zero?
      @log.puts "# #{command} #{variables.values.join(" ")}", out.string
      out.string.lines.map { |line| JSON.parse(line, symbolize_names: true) }
    ensure
      variables.each_key { |name| ENV.delete(name) }
    end
  end
end
