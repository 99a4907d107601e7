# frozen_string_literal: true

require_relative "../rank/plan_trial"

RSpec.describe "The MSCCL++ plans in SPEC_MSCCLPP_PLANS" do
  # Some of MSCCL++'s own plans have races, so a refusal is reported, and fails nothing.
  let(:refusals) { Dir[File.join(ENV.fetch("SPEC_MSCCLPP_PLANS"), "*.json")].to_h { |path| [path, failure_of(C::PlanError) { C::Plan.load(path) }] } }
  let(:paths) { refusals.keys - refusals.compact.keys }
  let(:paths_by_ranks) { paths.group_by { C::Plan.load(_1).ranks } }
  let(:seeds) { [*0..11] }
  let(:largest) { largest_for_plans(300_000) }

  before do
    skip "needs a folder of MSCCL++'s JSON, in SPEC_MSCCLPP_PLANS" unless ENV.key?("SPEC_MSCCLPP_PLANS")
    raise "SPEC_MSCCLPP_PLANS has no plan to run" if paths.empty?
  end

  def failure_of(kind = StandardError)
    yield
    nil
  rescue kind => e
    e.message
  end

  it "proves them, or names the file that it refuses" do
    expect(refusals.compact).to all(satisfy { |path, message| message.start_with?(path) })
    skip "#{paths.size} of #{refusals.size} are proved. Refused:\n#{refusals.compact.values.join("\n")}" if refusals.compact.any?
  end

  it "saves them in our format, lists them and draws them" do
    paths.map { C::Plan.load(_1) }.each do |plan|
      expect(C::Plan.parse(plan.to_json)).to eq(plan).and have_attributes(to_text: plan.to_text, to_svg: plan.to_svg)
    end
  end

  Helpers::MODES.each do |mode|
    it "runs them in one process, with #{mode.name}", mode.metadata do
      paths_by_ranks.each do |ranks, own|
        comm = communicator(ranks)
        own.each do |path|
          plan = C::Plan.load(path)
          expect(path => failure_of { seeds.each { PlanTrial.new(comm, _1, largest:).by(plan).run } }).to eq(path => nil)
        end
        comm.destroy!
      end
    end
  end

  [Helpers::MODES.first, *Helpers::HOST_MODES.first(2), Helpers::MODES[2], Helpers::Mode.new("eight GPUs", 8)].each do |mode|
    it "runs them with a process a rank, with #{mode.name}", mode.metadata do
      paths_by_ranks.each do |ranks, own|
        crew = crew_of(ranks)
        own.each do |path|
          code = "#{seeds}.each { PlanTrial.new(comm, _1, largest: #{largest}).by(C::Plan.load(#{path.inspect})).run }"
          expect(path => crew.try(code)).to eq(path => [seeds] * ranks)
        end
        crew.close
      end
    end
  end
end
