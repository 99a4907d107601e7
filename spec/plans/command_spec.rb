# frozen_string_literal: true

RSpec.describe "The plan command and its pictures" do
  include Command

  let(:folder) { Dir.mktmpdir }
  let(:saved) { File.join(folder, "ring.json").tap { Plans.ring(3).save(_1) } }

  after { FileUtils.rm_r(folder) }

  it "checks files, Ruby and built-in plans" do
    expect(run("plan check #{saved}")).to match([0, /ring: all_reduce, 3 ranks.*OK.*same order/m, ""])
    expect(run("plan check tree --collective broadcast --ranks 7 --root 2")).to match([0, /tree: broadcast with root 2, 7 ranks/, ""])
    Gallery.pipelined(3).save(saved)
    expect(run("plan check #{saved}")[1]).to include("different orders")
  end

  Dir[File.join(ROOT, "examples/plans/*.rb")].each do |example|
    it "runs #{File.basename(example)}, and checks its results" do
      out, err, status = ruby(File.join(ROOT, "exe/ignis-collective"), "plan", "run", example, *%w[--device cpu -n 1 --tensors 2 --json])
      expect([out.lines.map { JSON.parse(_1).values_at("ranks", "wrong") }, err, status.exitstatus]).to eq([[[4, 0]] * 4, "", 0])
    end
  end

  it "runs a file between processes and hosts, and a built-in plan", :hosts do
    expect(run("plan run --device cpu #{saved} --processes 3 --hosts 2 -b 1000 -e 1000 -n 1")).to match([0, /in 3 processes.*0 OK/m, ""])
    expect(run("plan run tree --collective reduce --ranks 3 --device cpu -e 1K -n 1")).to match([0, /reduce, algorithm tree.*0 OK/m, ""])
  end

  it "lists each step under its rank, at its time" do
    expect(Gallery.chained(2).to_text).to eq(<<~TEXT)
      chained: reduce with root 1, 2 ranks, 1 chunk, 6 steps

      time   rank 0                              rank 1
         0   copy tmp[0] <- in[0]
         1   signal 1                            wait 0
                                                 reduce out[0] <- in[0] + 0:tmp[0]
         2   wait 1                              signal 0
    TEXT
    expect(run("plan show #{saved}")).to eq([0, Plans.ring(3).to_text, ""])
  end

  it "draws a lane a rank and an arrow for each transfer" do
    picture = run("plan show ring --ranks 5 --svg")[1]
    expect([picture.scan(/>rank \d</).size, picture.scan("url(#head)").size]).to eq([5, 5 * 2 * 4])
    expect([run("plan show --svg #{saved}")[1], run("plan show #{saved} --svg #{folder}/a.svg") && File.read("#{folder}/a.svg")])
      .to all(eq(Plans.ring(3).to_svg).and(start_with("<svg xmlns=")))
    expect(C::Plan.define(:broadcast, ranks: 1, name: "<a & \e\xFF>") { nil }.to_svg).to include("&lt;a &amp;  \uFFFD&gt;")
  end

  it "plots time and bandwidth beside the floor" do
    sweep = "bench all_reduce --device cpu -b 0 -e 4K -f 8 -n 1"
    expect(run("#{sweep} --svg #{folder}/bench.svg")).to match([0, /0 OK/, ""])
    [run("#{sweep} --svg")[1], File.read("#{folder}/bench.svg")].each do |chart|
      expect(chart).to start_with("<svg").and include("time (us)", "bandwidth (GB/s)", "floor")
      expect(chart.scan(/<polyline points="(.*?)"/).flatten.map { _1.split.size }).to eq([2 * 4] * 4)
    end
  end

  it "fails with the cause", :bad_input do
    File.write("#{folder}/bad.rb", "Ignis::Collective::Plan.define(:all_reduce, ranks: 2) do |all|\n  all.rank(0).channel(1).wait\nend\n")
    File.write("#{folder}/typo.rb", "\nplan")
    { "check #{folder}/bad.rb" => [1, /deadlocks.*bad.rb:2/], "run #{folder}/typo.rb" => [1, /typo.rb:2: undefined/],
      "show #{folder}/none.json" => [1, /No such file/], "check" => [2, /one FILE/], "prove #{saved}" => [2, /Usage/],
      "check #{saved} --ranks 4" => [2, /does not fit/], "run #{saved} --ranks 4 --device cpu" => [1, /for 3 ranks/] }.each do |line, outcome|
      expect(run("plan #{line}").values_at(0, 2)).to match(outcome)
    end
  end
end
