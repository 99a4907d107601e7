require: rubocop-rspec

AllCops:
  TargetRubyVersion: 3.1
  NewCops: enable
  SuggestExtensions: false
  Exclude: ["{target,tmp,pkg,vendor}/**/*", ".*/**/*"]

Style/StringLiterals:
  EnforcedStyle: double_quotes
Style/StringLiteralsInInterpolation:
  EnforcedStyle: double_quotes

# The require path is the gem's name.
Naming/FileName:
  Exclude: [lib/ignis-collective.rb, torch/lib/ignis-collective-torch.rb]
# The public API fixes these names and keywords.
Naming/MethodParameterName:
  AllowedNames: [id, io, of, "on", op, tb, to]
Naming/AccessorMethodName:
  Exclude: [lib/ignis/collective/device_manager.rb]
Metrics/ParameterLists:
  CountKeywordArgs: false

Metrics/AbcSize:
  Max: 32
Metrics/MethodLength:
  Max: 16
Metrics/ClassLength:
  Max: 130
Metrics/CyclomaticComplexity:
  Max: 10
Metrics/PerceivedComplexity:
  Max: 10

# Specs are named for behaviour, and one collective call has several outcomes to check.
RSpec/DescribeClass:
  Enabled: false
RSpec/FilePath:
  Enabled: false
RSpec/MultipleExpectations:
  Max: 6
RSpec/ExampleLength:
  Max: 16
RSpec/NestedGroups:
  Max: 4
