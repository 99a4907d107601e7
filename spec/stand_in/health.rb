# frozen_string_literal: true

# Run by spec/stand_in_spec.rb. ECC and Xid errors count from a process's first reading, so each example has a process.
RSpec.describe "A GPU's health, through NVML" do
  # The status and the problems after each change of the stand-in's variables.
  def readings(machine, *changes)
    script_output(<<~RUBY, env: { "STAND_IN_PEERS" => machine.to_s }).lines(chomp: true)
      require "ignis-collective"
      monitor = Ignis::Collective::HealthMonitor.new([0])
      #{changes}.each do |change|
        change.each { |name, value| ENV["STAND_IN_\#{name.upcase}"] = value.to_s }
        puts monitor.check![0].then { [_1.status, *_1.problems] }.join(", ")
      end
    RUBY
  end

  it "does not hold an earlier job's ECC errors against it, but new ones" do
    expect(readings(:nvswitch, { ecc_uncorrected: 3 }, { ecc_corrected: 9 }, { ecc_uncorrected: 0 }, { ecc_uncorrected: 1 }))
      .to eq(["healthy", "healthy", "healthy", "critical, uncorrected ECC errors"])
  end

  it "warns once of a remapped row, a contained error or an Xid that it does not know" do
    expect(readings(:nvswitch, { xids: "63" }, {}, { xids: "63,94,999" }, {}))
      .to eq(["warning, Xid 63", "healthy", "warning, Xid 94, Xid 999", "healthy"])
  end

  it "fails it for good after an Xid that needs a reset" do
    expect(readings(:nvswitch, { xids: "64" }, {}, {})).to eq(["critical, Xid 64", "critical, Xid 64", "failed, Xid 64"])
  end

  it "takes the card's own threshold for too hot, and only warns where it has none" do
    found = %i[nvswitch geforces wsl2].map { |machine| readings(machine, *[86, 87, 94, 95, 70].map { { celsius: _1 } }).map { _1[/\w+/] } }
    expect(found).to eq([%w[warning critical critical failed healthy], %w[warning warning warning critical healthy],
                         %w[warning warning warning warning healthy]])
  end
end
