# frozen_string_literal: true

# The driver is loaded once a process, so each of these runs other specs in a child.
RSpec.describe "A stand-in for the driver, with eight GPUs", :slow, needs: :ffi do
  before { skip "needs cargo" unless StandIn.can_build? }

  # Returns the violations in the log.
  def run_specs(peers, *arguments)
    Dir.mktmpdir do |folder|
      log = File.join(folder, "log")
      out, err, status = ruby(Gem.bin_path("rspec-core", "rspec"), *arguments, env: StandIn.env(peers, log:), chdir: ROOT)
      violations = File.exist?(log) ? File.foreach(log).grep(/\Aviolation/) : []
      expect(status.success? && out.match?(/^[1-9]\d* examples, 0 failures$/)).to be(true), [*violations.first(5), out, err].join("\n")
      violations
    end
  end

  { all: "between all", none: "between none", islands: "within two islands" }.each do |peers, where|
    it "runs every collective with peer access #{where}" do
      expect(run_specs(peers, "spec/multi_gpu_spec.rb", "spec/stand_in/launches.rb", "--tag", "~processes")).to eq([])
    end
  end

  it "reports each kind of misuse" do
    expect(run_specs(:islands, "spec/stand_in/misuse.rb")).not_to be_empty
  end
end
