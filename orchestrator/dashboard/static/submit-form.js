// The form of the Submit page: what is typed in it, and the request that this makes.

import { h, patch } from "./dom.js";
import { Editor } from "./editor.js";
import { IF_CHANGED } from "./messages.js";
import { lines } from "./format.js";
import { field } from "./widgets.js";

export const PASTED = "The text";
const LONGEST_TEXT = 4 * 1024 * 1024;

const parentOf = (path) => path.trim().replace(/\/?[^/]*$/, "") || "/";
const folderOf = (path) => (/\.(ya?ml|json)$/i.test(path.trim()) ? parentOf(path) : path.trim());

const absolute = (name, placeholder, more) =>
  h("input.mono", {
    name,
    placeholder,
    required: true,
    maxlength: 4096,
    pattern: "\\s*\\/.*",
    title: "An absolute path, which starts with /",
    spellcheck: "false",
    ...more,
  });

/** What is typed lasts as long as the tab, and no longer, since a campaign's text may hold secrets. */
export class SubmitForm {
  constructor(onEdit, onSubmit) {
    const source = (value, label) =>
      h("label.check", {}, h("input", { type: "radio", name: "source", value, checked: value === "file" }), label);
    const area = (name, rows, placeholder) => h("textarea", { name, rows, placeholder, spellcheck: "false" });
    const options = Object.entries({ list: "List what differs", ...IF_CHANGED }).map(([value, label]) =>
      h("option", { value }, label),
    );
    const path = absolute("path", "/home/me/project/campaign.yaml", {
      value: localStorage.getItem("campaign"),
      onpaste: (event) => this.takeAsText(event),
    });
    this.editor = new Editor({ name: "text", id: "text", rows: 14, required: true });
    this.startsFrom = h("span");
    this.unsaved = h("p.error", { role: "status" });
    this.parts = {
      file: h("fieldset", {}, field("Campaign file", path, "Its absolute path on the service's host.")),
      text: h(
        "fieldset",
        {},
        h("div.field", {}, h("label", { for: "text" }, "Campaign text"), this.editor.node),
        field("Folder that its paths start from", absolute("folder", "/home/me/project"), this.startsFrom),
      ),
    };
    const onsubmit = (event) => {
      event.preventDefault();
      localStorage.setItem("campaign", path.value);
      onSubmit(this.request());
    };
    this.node = h(
      "form",
      { onsubmit, oninput: () => (this.arrange(), this.save(), onEdit()) },
      h(
        "fieldset.sources",
        {},
        h("legend", {}, "Give the campaign as"),
        source("file", "A file on the service's host"),
        source("text", "Pasted text"),
      ),
      Object.values(this.parts),
      field("Overrides", area("set", 2, "resources.time=12h"), "One KEY=VALUE on each line."),
      field("Only these arms", area("arms", 1), "One on each line. By default, all."),
      field("If a recorded arm differs", h("select", { name: "differs" }, options)),
      field(
        "Reason to accept",
        h("input", { name: "accept", oninput: () => this.chooseToAccept() }),
        "Only to go on from a checkpoint with other code or science. It goes on record.",
      ),
      field(
        "Reason for a duplicate",
        h("input", { name: "duplicate" }),
        "Only if a twin of an existing arm is wanted. It goes on record.",
      ),
      h(
        "label.check",
        {},
        h("input", { type: "checkbox", name: "hold" }),
        "Hold: record the arms, and queue them at Resume",
      ),
      this.unsaved,
      h("div.row.end", {}, h("button", {}, "Show the plan")),
    );
    this.fields = this.node.elements;
    this.restore();
    this.arrange();
  }

  request() {
    const { source, path, text, folder, set, arms, hold, duplicate, differs, accept } = this.fields;
    return {
      ...(source.value === "text"
        ? { spec: text.value, base_dir: folderOf(folder.value), file: PASTED }
        : { spec: { include: [path.value.trim()] }, base_dir: parentOf(path.value), file: "Campaign file" }),
      set: lines(set.value),
      arms: lines(arms.value),
      hold: hold.checked,
      duplicate: duplicate.value.trim() || null,
      amend: differs.value === "amend",
      accept: differs.value === "accept" ? accept.value.trim() : null,
      restart: differs.value === "restart",
    };
  }

  /** A disabled part is not validated, so only the chosen way is required. */
  arrange() {
    const { source, folder, text } = this.fields;
    for (const [name, part] of Object.entries(this.parts)) part.hidden = part.disabled = name !== source.value;
    text.setCustomValidity(text.value.length > LONGEST_TEXT ? "The text may have 4 MB. Split the campaign." : "");
    patch(
      this.startsFrom,
      folderOf(folder.value) === folder.value.trim()
        ? "Where the file would be, on the service's host. Its code and relative paths are looked for there."
        : `That is a file, so its folder is used: ${folderOf(folder.value)}`,
    );
  }

  /** Or the reason would be typed and not used. */
  chooseToAccept() {
    const { differs, accept } = this.fields;
    if (differs.value === "list" && accept.value.trim()) differs.value = "accept";
  }

  /** Several lines are not a path. */
  takeAsText(event) {
    const pasted = event.clipboardData.getData("text");
    if (!pasted.trim().includes("\n")) return;
    event.preventDefault();
    const { source, path, text, folder } = this.fields;
    [source.value, text.value] = ["text", pasted];
    folder.value ||= path.value && parentOf(path.value);
    text.dispatchEvent(new Event("input", { bubbles: true }));
    text.focus();
  }

  save() {
    const names = [...this.fields].map((each) => each.name).filter(Boolean);
    const typed = names.map((name) => [name, name === "hold" ? this.fields.hold.checked : this.fields[name].value]);
    try {
      sessionStorage.setItem("form", JSON.stringify(typed));
      patch(this.unsaved);
    } catch {
      sessionStorage.removeItem("form");
      patch(this.unsaved, "This is more than the browser keeps, so a reload would lose it.");
    }
  }

  restore() {
    for (const [name, value] of JSON.parse(sessionStorage.getItem("form")) ?? [])
      if (this.fields[name]) this.fields[name][name === "hold" ? "checked" : "value"] = value;
  }
}
