# frozen_string_literal: true

source "https://rubygems.org"

gemspec

gem "csv"
gem "ffi"
gem "fiddle"
gem "narray"
gem "rake"
gem "rbs"
gem "rspec"
gem "rubocop"
gem "rubocop-rspec"
