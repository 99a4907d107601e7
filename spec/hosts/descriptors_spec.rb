# frozen_string_literal: true

RSpec.describe "The limit on file descriptors across hosts", :hosts do
  # From none, through the counts at which UCX itself would run out, to enough.
  let(:spares) { SoftRoce.present? ? [0, 9, 14, 20, 200] : [*0..24, *(28..60).step(4), 200] }
  let(:names_the_limit) { have_attributes(message: /Too many open files/) }

  it "fails a split on every rank, and leaves the communicator working" do
    crew = crew_on([0, 1]).tap { _1.run("roll_call") }
    outcomes = spares.map { crew.try("with_spare_descriptors(#{_1}) { comm.split(color: 0).then { |part| roll_call(part).tap { part.destroy! } } }") }
    expect(outcomes.flatten).to all(eq(3).or(names_the_limit))
    expect([outcomes.first, outcomes.last]).to match([all(have_raised("TransportError", /`ulimit -n` is \d+/)), [3, 3]])
    expect(crew.run("roll_call")).to eq([3, 3])
  end

  it "fails initialize! on every rank, at its first worker or at those of its pipelines" do
    crew = crew_on([0, 1], env: { "IGNIS_TILE_BYTES" => "65536" }).tap { _1.run("open_communicator.destroy!; nil") }
    # Fewer do not get as far as UCX.
    outcomes = spares.grep(8..).map do |spare|
      crew.try("with_spare_descriptors(rank == 1 ? #{spare} : 200) { open_communicator.then { |new| roll_call(new).tap { new.destroy! } } }")
    end
    expect(outcomes).to all(eq([3, 3]).or(all(names_the_limit)))
    expect([outcomes.first, outcomes.last]).to match([all(have_raised("TransportError", /rank 1.*`ulimit -n`/)), [3, 3]])
  end

  it "fails a shrink" do
    crew = crew_on([0, 1, 2]).tap { _1.run("roll_call") }
    crew.signal("KILL", 2)
    crew.try("roll_call", on: [0, 1])
    expect(crew.try("with_spare_descriptors(8) { comm.shrink }", on: [0, 1])).to all(have_raised("TransportError", /`ulimit -n`/))
  end

  it "fails on every rank a call that needs new connections" do
    # A self-test would have made them.
    crew = crew_on([0, 1, 2, 3], env: { "UCX_LOG_LEVEL" => "fatal", "IGNIS_SELF_TEST" => "off" }).tap { _1.run("roll_call") }
    expect(crew.try("with_spare_descriptors(0) { comm.all_reduce(C::Buffer.zeros(1 << 16), algorithm: :direct) }"))
      .to all(have_raised("TransportError", /`ulimit -n`/))
  end
end
