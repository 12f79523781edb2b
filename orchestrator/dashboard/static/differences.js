export default function differences(main) {}
