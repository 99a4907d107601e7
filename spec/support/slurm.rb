# frozen_string_literal: true

require "tmpdir"

# A Slurm cluster of two nodes on this machine, from Debian's packages unpacked in a folder. It has no authentication, so
# it is only for a network namespace of its own.
class Slurm
  def initialize(root)
    @root = root
    @state = Dir.mktmpdir
    File.write(env["SLURM_CONF"], configuration)
    # This plugin needs no cgroups until one is asked for, and none is.
    File.write(File.join(@state, "cgroup.conf"), "CgroupPlugin=cgroup/v1\n")
    stepd = program("slurmstepd")
    commands = [[program("slurmctld")], *%w[a b].map { |node| [program("slurmd"), "-N", node, "-d", stepd] }]
    @pids = commands.map { |command| spawn(env, *command, "-D", %i[out err] => [File.join(@state, "log"), "a"]) }
    await_nodes
  end

  def env = { "SLURM_CONF" => File.join(@state, "slurm.conf"), "LD_LIBRARY_PATH" => plugins }
  def program(name) = Dir[File.join(@root, "usr/{bin,sbin}/#{name}{,-wlm}")].first

  def close
    @pids.each { |pid| Process.kill("KILL", pid) }.each { |pid| Process.wait(pid) }
    FileUtils.remove_entry(@state)
  end

  private

  def plugins = Dir[File.join(@root, "usr/lib/*/slurm-wlm")].first

  def await_nodes
    Timeout.timeout(60) { sleep 0.1 until Open3.capture2e(env, program("sinfo"), "-h", "-o", "%D %t").first == "2 idle\n" }
  rescue Timeout::Error
    raise "Slurm has not started:\n#{File.read(File.join(@state, "log")).tap { close }}"
  end

  def configuration = <<~TEXT
    ClusterName=spec
    SlurmctldHost=localhost(127.0.0.1)
    AuthType=auth/none
    CredType=cred/none
    PluginDir=#{plugins}
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MailProg=/bin/true
    SlurmdParameters=config_overrides
    StateSaveLocation=#{@state}
    SlurmctldPidFile=#{@state}/controller.pid
    SlurmdPidFile=#{@state}/%n.pid
    SlurmdSpoolDir=#{@state}/%n
    NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=4
    NodeName=b NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=4
    PartitionName=all Nodes=a,b Default=YES OverSubscribe=FORCE
  TEXT
end
