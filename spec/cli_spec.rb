# frozen_string_literal: true

RSpec.describe "The ignis-collective command" do
  include Command

  def bench(line, tensors: "--tensors 2")
    status, out, err = run("bench #{line} -n 1 -w 0 --json #{tensors}")
    raise "bench exited with #{status}: #{err}#{out}" unless status.zero?

    out.lines.map { JSON.parse(_1, symbolize_names: true) }
  end

  def with_sizes(text)
    Dir.mktmpdir { |folder| yield File.join(folder, "sizes.txt").tap { File.binwrite(_1, text) } }
  end

  it "runs as a program" do
    out, _, status = ruby(File.join(ROOT, "exe/ignis-collective"), "version")
    expect([out, status.exitstatus]).to eq(["#{C::VERSION}\n", 0])
  end

  it "answers --version among a command's options" do
    answers = ["check", "bench", "run", "plan show", "tune"].map { ruby(File.join(ROOT, "exe/ignis-collective"), *_1.split, "--version") }
    expect(answers).to all(match(["ignis-collective #{C::VERSION}\n", "", be_success]))
  end

  it "lists devices and transports, and says why any is unavailable" do
    status, out, = run("info")
    expect(status).to eq(0)
    expect(out).to match(/cpu: \d+ threads/).and match(C.gpu_count.zero? ? /no GPU: \w+/ : /GPU 0: /)
    expect(out).to match(/host_memory +available/).and match(/nvlink +(available|unavailable: \w+)/)
    expect(out.lines.last.strip).to eq(File.join(ROOT, "lib/ignis/collective/libnccl.so.2"))
  end

  { "cpu" => {}, "0" => { gpus: 1 } }.each do |device, metadata|
    it "checks collectives in several processes on device #{device}", :slow, metadata do
      lines = ["all_reduce --foreign --compute", "gather --ranks 4 -r 3", "scatter -r 1", "all_to_all --ranks 4", "send_recv"]
      rows = lines.flat_map { bench("#{_1} --processes 2 --device #{device} -b 40K -e 40K") }
      expect(rows.map { _1.values_at(:ranks, :processes, :wrong) }).to eq([2, 4, 2, 4, 2].map { [_1, 2, 0] })
    end
  end

  it "gives each call other tensors than the last, unless told to repeat one", :slow do
    found = ["", "--tensors 3", "--tensors 1"].map do |flags|
      seen = []
      watch = TracePoint.new(:call) { seen << _1.binding.local_variable_get(:tensors).first if _1.method_id == :all_reduce }
      row, = watch.enable(target: C::Communicator.instance_method(:all_reduce)) { bench("all_reduce -b 1K -e 1K --device cpu", tensors: flags) }
      [*row.values_at(:tensors, :wrong), seen.uniq(&:object_id).size, seen.each_cons(2).any? { |one, other| one.equal?(other) }]
    end
    expect(found).to eq([[16, 0, 16, false], [3, 0, 3, false], [1, 0, 1, true]])
  end

  it "prints nccl-tests' columns and the floor" do
    _, out, = run("bench all_reduce -b 8 -e 1K -f 8 -n 2 --device cpu")
    expect(out).to match(/size +count +type +redop +root +time +algbw +busbw +#wrong +floor/)
    expect(out.lines.grep_v(/\A#/).map { _1.split.values_at(0, 1, 2, 3, 4, 8) })
      .to eq([[8, 2], [64, 16], [512, 128]].map { |size, count| %W[#{size} #{count} float32 sum -1 0] })
  end

  { "cpu" => {}, "0" => { gpus: 1 } }.each do |device, metadata|
    { all_reduce: [1500, 4 / 3.0], broadcast: [1500, 1], reduce: [1500, 1], all_gather: [500, 2 / 3.0],
      reduce_scatter: [500, 2 / 3.0], alltoall: [500, 2 / 3.0], gather: [500, 2 / 3.0], scatter: [500, 2 / 3.0],
      sendrecv: [1500, 1] }.each do |name, (count, bus_factor)|
      it "times and checks #{name} on device #{device}", metadata do
        row, = bench("#{name} -b 3000 -e 3000 -d half -r 1 -z 0 --offset 2 --ranks 3 --device #{device} --algorithm tree")
        expect(row).to include(size: 3000, count:, type: "float16", wrong: 0, floor_us: be >= 0)
        expect(row[:busbw]).to be_within(0.002).of(row[:algbw] * bus_factor)
      end
    end
  end

  it "has data that stays exact for every dtype and op, on few ranks or many", :slow do
    rows = [2, 20].flat_map { bench("all_reduce -b 4K -e 4K -d all -o all --ranks #{_1} --device cpu") }
    expect(rows.map { _1[:wrong] }).to eq([0] * 140)
  end

  it "passes over the integer average that a plan refuses, unless nothing else is asked for" do
    expect(bench("all_reduce -b 64 -e 64 -d int8 -o all -a 1 -p 0 -G 0 --algorithm ring --device cpu").map { _1[:redop] })
      .to eq(%w[sum prod min max])
    expect(run("bench all_reduce -b 64 -e 64 -d int8 -o avg --algorithm ring --device cpu").values_at(0, 2)).to match([2, /:auto/])
  end

  it "counts wrong elements, and fails", :bad_input do
    comm = C::Communicator.open(host_ranks: 2)
    comm.define_singleton_method(:all_reduce) { |tensors, **options| super(tensors, **options).last.slice(700, 3).fill(-1) }
    allow(C::Communicator).to receive(:open).and_yield(comm)
    expect(run("bench all_reduce -b 4K -e 4K --device cpu").first(2)).to match([1, /Wrong values: 3 FAILED/])
  end

  it "reduces the tensors that a file lists, however it was saved" do
    ["wte.weight 1000\nh.0.bias 24\n", "\uFEFFname;count\r\n\r\nwte.weight;1,000\r\n# a comment\r\nh.0.bias;24", "1000\n24\n"].each do |text|
      rows = with_sizes(text) { bench("all_reduce_many --sizes #{_1} --device cpu") }
      expect(rows).to match([include(count: 1024, size: 4096, wrong: 0)])
    end
  end

  it "leaves out a total, whatever its name" do
    expect(with_sizes("encoder params 20\nsum 25\nb 45\n") { bench("all_reduce_many --sizes #{_1} --device cpu") }).to match([include(count: 90)])
    ["Total,300", "TOTAL PARAMS: 300", "Trainable params: 300", ",300", "total_params 300", "All,300", "sum 300"].each do |total|
      expect(with_sizes("a,100\nb,200\n#{total}\n") { bench("all_reduce_many --sizes #{_1} --device cpu") }).to match([include(count: 300)])
    end
  end

  it "passes over the line that tells Excel the separator" do
    expect(with_sizes("sep=,\nname,count\na,7\n") { bench("all_reduce_many --sizes #{_1} --device cpu") }).to match([include(count: 7)])
  end

  it "reads or refuses very long lines" do
    expect(with_sizes("a#{" " * 200_000}7\n") { bench("all_reduce_many --sizes #{_1} --device cpu") }).to match([include(count: 7)])
    expect(with_sizes("a 1\n#{"a " * 100_000}\n") { run("bench all_reduce_many --sizes #{_1}") }).to match([2, "", /line 2/])
  end

  { "cpu" => {}, "0" => { gpus: 1 } }.each do |device, metadata|
    it "takes nccl-tests' other flags on device #{device}", metadata do
      flags = ["-z 1", "-z 3 -m 2", "-z 0 -C 1", "-c 3", "-T 0", "-a 3", "-R 0", "-R 1", "-u 1", "-o mulsum", "-y 0 -x 0 -D 0 -V 0 -p 1"]
      flags << "-G 2" unless device == "cpu" || ENV.key?("SPEC_HIP")
      expect(flags.flat_map { bench("all_reduce -b 4K -e 4K --device #{device} #{_1}") }).to all(include(wrong: 0, time_us: be_positive))
    end
  end

  it "adds the columns, the cycles and the file that flags ask for" do
    Dir.mktmpdir do |folder|
      rows = bench("all_reduce -b 4K -e 4K --device cpu -N 2 -I 1 -M 1 -S 1 -J #{folder}/out.json")
      expect(rows).to match([include(i_min_us: be_positive, reserved: be >= 8192, timestamp: /\A\d{4}-/)] * 2)
      expect(JSON.parse(File.read("#{folder}/out.json"), symbolize_names: true)[:results]).to eq(rows)
    end
  end

  it "names a bad line of that file" do
    ["b -3", "b 1.5", "b 768 768", "b"].each do |line|
      expect(with_sizes("a 1\n#{line}\n") { run("bench all_reduce_many --sizes #{_1}") }).to match([2, "", /line 2: .*#{line}/])
    end
  end

  { "frobnicate" => /unknown command/, "bench" => /takes one of all_reduce/, "bench all_reduce -b lots" => /"lots" is not a size/,
    "bench all_reduce -b 2K -e 1K" => /above --maxbytes/, "bench all_reduce -n 0" => /--iters takes/,
    "bench all_reduce -d float128" => /--datatype takes/, "bench reduce -r 4" => /--root takes/,
    "bench all_reduce -b 8 -e 16 -i 0" => /over \d+ sizes/, "bench all_reduce --ranks 1025" => /1 to 1024/,
    "bench all_reduce_many" => /needs --sizes/, "bench all_reduce_many --sizes /none" => /cannot read/,
    "bench all_reduce -D 1" => /particular to NCCL/, "bench all_reduce -G 1 -z 1" => /cannot wait between calls/,
    "bench all_reduce -G 1 --device cpu" => /--cudagraph needs GPUs/,
    "bench all_reduce --device 77" => /Invalid GPU IDs/, "bench all_reduce --wat" => /invalid option/ }.each do |line, message|
    it "explains what is wrong with `#{line}`" do
      expect(run(line).values_at(0, 2)).to match([2, message])
    end
  end
end
