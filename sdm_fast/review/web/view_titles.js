// The heading, the explanation and the default order of each kind of view.

const BY_CONFIDENCE = { order: "confident" };

export const VIEW_KINDS = new Map(Object.entries({
  all: { title: "All images", order: "name" },
  class: { ...BY_CONFIDENCE, empty: "No image is in this class yet." },
  outliers: {
    ...BY_CONFIDENCE,
    title: "Outliers",
    hint: "Images that fit none of your classes",
    empty: "There are no outliers.",
  },
  groups: {
    title: "Outlier groups",
    hint: "Similar outliers. A group may be a new class",
    empty: "There are no groups. They appear when some unlabeled images fit none of your classes.",
  },
  group: { title: "Outlier group", hint: "The most typical first", isDetail: true },
  uncertain: {
    title: "Least certain",
    fixedOrder: "uncertain",
    hint: "Mistakes are likeliest here",
    empty: "No image has a predicted class yet.",
  },
  next: { title: "Label next", hint: "Labels for these images would help most" },
  labeled: { title: "Labeled", hint: "The latest first", empty: "You have not labeled any image yet." },
  errors: {
    title: "Labels to check",
    hint: "Your other labels disagree with these. Press Y to keep a label",
    empty: "Your labels agree with each other.",
  },
  rejected: { title: "Marked wrong", hint: "Give these their class", empty: "Nothing is waiting for a class." },
  burst: { title: "Burst", hint: "Nearly identical images", isDetail: true },
  directory: { order: "name" },
  similar: { title: "More like this", hint: "The most similar first", isDetail: true },
  text: { hint: "The best match first" },
}));

export const ORDER_NAMES = { confident: "Most certain first", uncertain: "Least certain first", name: "By file name" };
