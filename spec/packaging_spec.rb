# frozen_string_literal: true

RSpec.describe "Packaging", :release, :slow do
  let(:use) { 'require "ignis-collective"; Ignis::Collective::Communicator.open(host_ranks: 2) { p _1.all_reduce(_1.buffers([[1], [2]]))[0].to_a }' }
  # None of this checkout's load path, and no Bundler. Optimizing would take minutes, and `rake native:check` covers it.
  let(:bare) do
    { **ENV.keys.grep(/\A(BUNDLE|RUBYOPT)/).to_h { [_1, nil] },
      "CARGO_PROFILE_RELEASE_OPT_LEVEL" => "0", "CARGO_PROFILE_RELEASE_LTO" => "off", "CARGO_PROFILE_RELEASE_CODEGEN_UNITS" => "16" }
  end

  def can_build? = system("cargo --version", %i[out err] => File::NULL)

  def succeed(*command, env: {}, **options)
    output, status = Open3.capture2e(bare.merge(env), *command, **options)
    raise "#{command.join(" ")} failed:\n#{output}" unless status.success?

    output
  end

  def configure(env)
    Dir.mktmpdir { |folder| ruby(File.join(ROOT, "ext/ignis_collective/extconf.rb"), env:, chdir: folder) }
  end

  it "builds a gem that installs and runs outside the checkout" do
    skip "needs cargo" unless can_build?
    Dir.mktmpdir do |home|
      env = { "GEM_HOME" => File.join(home, "gems") }
      succeed("gem", "build", "ignis-collective.gemspec", "--output", File.join(home, "built.gem"), chdir: ROOT)
      succeed("gem", "install", "--local", "--no-document", "built.gem", env:, chdir: home)
      expect(succeed(RbConfig.ruby, "-e", use, env:, chdir: home)).to eq("[3.0]\n")
      expect(succeed(File.join(home, "gems/bin/ignis-collective"), "info", env:, chdir: home))
        .to include("Transports").and match(%r{#{home}/gems/\S+/libnccl\.so\.2$})
      File.write(File.join(home, "ranks.rb"), 'require "ignis-collective"; p Ignis::Collective::Communicator.from_env.size')
      expect(succeed(File.join(home, "gems/bin/ignis-collective"), "run", "-n", "2", "ranks.rb", env:, chdir: home)).to eq("2\n2\n")
      expect(Dir.glob("**/target", base: home)).to be_empty
    end
  end

  it "installs through Bundler from a git URL" do
    skip "needs cargo" unless can_build?
    Dir.mktmpdir do |home|
      files = Gem::Specification.load(File.join(ROOT, "ignis-collective.gemspec")).files + ["ignis-collective.gemspec"]
      source = FileUtils.mkdir_p(File.join(home, "source")).first
      succeed("cp", "--parents", *files, source, chdir: ROOT)
      succeed("git init -q && git add . && git -c user.name=spec -c user.email=spec@example.com commit -qm source", chdir: source)
      File.write(File.join(home, "Gemfile"), "gem 'ignis-collective', git: 'file://#{source}'\n")
      env = { "BUNDLE_PATH" => File.join(home, "bundle"), "BUNDLE_USER_HOME" => File.join(home, "user") }
      succeed("bundle", "install", env:, chdir: home)
      expect(succeed("bundle", "exec", "ruby", "-e", use, env:, chdir: home)).to eq("[3.0]\n")
    end
  end

  it "says in one line to install cargo" do
    expect(configure("CARGO" => "/none/cargo")).to match(["", /\A.*needs cargo: install Rust.*\n\z/, have_attributes(success?: false)])
  end

  it "says in one line to install libclang" do
    skip "needs cargo" unless can_build?
    expect(configure("LIBCLANG_PATH" => "/none")).to match(["", /\A.*needs libclang: install libclang-dev.*\n\z/, have_attributes(success?: false)])
  end
end
