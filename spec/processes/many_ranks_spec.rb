# frozen_string_literal: true

RSpec.describe "ignis-collective run with hundreds of ranks", :slow do
  include_context "with launchers"

  def shells(count, code, **options) = start_run("-n", count, "--no-ruby", "sh", "-c", code, **options)

  it "raises its own limit on open files, and leaves the ranks theirs" do
    job = shells(200, 'echo "$RANK $(ulimit -Sn)"', rlimit_nofile: [128, 512])
    expect([job.result.last, job.lines]).to match([0, match_array(Array.new(200) { "#{_1} 128" })])
  end

  it "names the limit if it cannot be raised" do
    expect(shells(200, "true", rlimit_nofile: 128).result).to match([/200 ranks need \d+ open files, but `ulimit -Hn` is 128/, 2])
  end

  it "leaves no rank's child behind when it is killed" do
    job = shells(300, "sleep 90 & echo $!; wait")
    eventually { job.lines.size == 300 }
    expect { job.signal("KILL") && eventually(within: 20) { job.lines.none? { alive?(_1) } } }
      .to change { job.lines.count { alive?(_1) } }.from(300).to(0)
  end
end
