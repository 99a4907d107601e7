# frozen_string_literal: true

require "open3"

# For specs that start jobs as a user does: with no token, and with a home folder that is the example's own.
RSpec.shared_context "with launchers" do
  let(:folder) { Dir.mktmpdir }
  let(:home) { new_folder("home") }
  let(:port) { crew_of(0).port }
  let(:started) { [] }

  after do
    started.each(&:close)
    FileUtils.remove_entry(folder)
  end

  def new_folder(name) = FileUtils.mkdir_p(File.join(folder, name)).first
  def user_env = { "HOME" => home, "IGNIS_TOKEN" => nil, "RUBYOPT" => "--disable-gems", "RUBYLIB" => load_path }
  def load_path = [File.join(ROOT, "lib"), *ENV.fetch("RUBYLIB", nil)].join(":")
  def run_command = [RbConfig.ruby, File.join(ROOT, "exe/ignis-collective"), "run"]

  # Writes a script that has +rank+, and +comm+ for its communicator. Returns its path.
  def script(source, name: "script.rb")
    File.join(folder, name).tap { |path| File.write(path, <<~RUBY + source) }
      autoload :Ignis, "ignis-collective"
      def rank = ENV["RANK"].to_i
      def comm = $comm ||= Ignis::Collective::Communicator.from_env(device: :cpu, timeout: Float(ENV.fetch("SPEC_TIMEOUT", 40)))
      def await(name) = (sleep 0.01 until File.exist?(File.join(__dir__, name)))
      def mark(name) = File.write(File.join(__dir__, name), "")
      $stdout.sync = true
    RUBY
  end

  def mark(name) = File.write(File.join(folder, name), "")
  def marked?(name) = File.exist?(File.join(folder, name))
  def await(name) = eventually { marked?(name) }

  def start(*command, env: {}, **options) = Started.new(user_env.merge(env), *command.map(&:to_s), **options).tap { started << _1 }
  def start_run(*arguments, **options) = start(*run_command, *arguments, **options)

  def alive?(pid)
    File.read("/proc/#{pid}/stat").rpartition(") ").last[0] != "Z"
  rescue Errno::ENOENT, Errno::ESRCH
    false
  end
end

# A command that runs in the background, with both outputs in one pipe.
class Started
  attr_reader :output

  def initialize(env, *command, **options)
    reader, writer = IO.pipe
    @waiter = Process.detach(spawn(env, *command, in: File::NULL, out: writer, err: writer, **options))
    writer.close
    @output = +""
    @reading = Thread.new { reader.each_line { |line| @output << line }.close }
  end

  def pid = @waiter.pid
  def signal(name) = Process.kill(name, pid)
  def lines = output.lines(chomp: true)

  # The output and the exit status.
  def result
    raise "the command has not ended, and has written:\n#{output}" unless @waiter.join(90) && @reading.join(30)

    [output, @waiter.value.exitstatus]
  end

  def close
    signal("KILL") if @waiter.alive?
    @waiter.join
  rescue Errno::ESRCH
    nil
  end
end
