# frozen_string_literal: true

require "tmpdir"

# The real launchers that spec/launchers_spec.rb runs.
module RealLaunchers
  extend Rake::FileUtilsExt

  # They are unpacked and not installed, which would start their daemons.
  SLURM_PACKAGES = %w[slurmctld slurmd slurm-client slurm-wlm-basic-plugins].freeze
  # All three launchers listen on every interface. In these namespaces that is only loopback, and no process outlives
  # the specs.
  ISOLATED = %w[unshare --net --uts --mount --pid --fork --kill-child --mount-proc].freeze
  # The resolver gives IPv4 addresses only to a host that has one besides 127.0.0.1.
  PREPARE = "mount -t sysfs none /sys && hostname localhost && ip link set lo up && " \
            "ip address add 127.0.0.2/8 dev lo && \"$@\"; exit $?"

  class << self
    def missing
      return "MPICH and torchrun come through micromamba" unless Precompiled.possible?
      return "Slurm comes from Debian" unless File.exist?("/etc/debian_version")

      "they run in namespaces, which need root" unless system(*ISOLATED, "true", err: File::NULL)
    end

    def check
      env = { "SPEC_SLURM" => slurm, "SPEC_MPICH" => Precompiled.conda("mpich", "mpiexec", "mpich"),
              "SPEC_TORCHRUN" => Precompiled.conda("torchrun", "torchrun", "pytorch-cpu", "nomkl") }
      sh env, *ISOLATED, "sh", "-c", PREPARE, "sh", RbConfig.ruby, "-S", "rspec", "spec/launchers_spec.rb"
    end

    private

    def slurm
      folder = File.join(Precompiled::CACHE, "slurm")
      return folder if File.directory?(folder)

      mkdir_p Precompiled::CACHE
      Dir.mktmpdir("slurm", Precompiled::CACHE) do |work|
        download = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", *SLURM_PACKAGES]
        # The lists of packages may be out of date.
        sh(*download, chdir: work) { |passed, _| passed || (sh("apt-get -qq update") && sh(*download, chdir: work)) }
        Dir.glob("*.deb", base: work).each { |package| sh "dpkg-deb", "--extract", package, "root", chdir: work }
        mv File.join(work, "root"), folder
      end
      folder
    end
  end
end

namespace :launchers do
  desc "Run jobs under Slurm's srun, MPICH's mpiexec and torchrun"
  task check: :compile do
    reason = RealLaunchers.missing
    next RealLaunchers.check unless reason

    ENV["CI"] ? abort("The real launchers cannot run: #{reason}") : warn("Skipped the real launchers: #{reason}")
  end
end
