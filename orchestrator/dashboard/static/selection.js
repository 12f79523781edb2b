export const selectColumn = (arms) => ({ title: "", bare: true, cell: () => null });
export const selectionBar = (arms) => document.createComment("");
